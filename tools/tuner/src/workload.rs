//! An op's tensors on the device, in enough copies that no call finds its weights in cache, and its expected result.

use crate::data::{FileData, POISON};
use crate::interpreted::Effort;
use crate::probe::Weights;
use crate::reference::Reference;
use crate::routing::Routing;
use crate::timer::Timer;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tilewright_device::{Buffer, Device, Kind, Launch, Tensor};
use tilewright_jit::{Error, Jit, OpKey, Source};
use tilewright_ops::{HostTensor, HostTensors, Op, Ready, TensorSpec};
use tilewright_passes::Target;
use tilewright_reference::{make_exact, random_inputs_where};

/// Weights are replicated until they take this many bytes, as in tools/peers, or a [multiple](coldness) of it.
const COLD_BYTES: usize = 256 << 20;
const FEWEST_COPIES: usize = 4;
const MOST_COPIES: usize = 32;
/// A replay has fewer calls if it would take longer than this. Cache contents cannot matter to such slow calls.
const LONGEST_REPLAY: Duration = Duration::from_millis(100);

/// The last workload's weights, on the host and on the device, kept for the next workload to reuse.
#[derive(Default)]
pub struct Stock {
    key: Option<OpKey>,
    /// The inputs that results are checked with.
    host: HostTensors,
    /// The copies that are timed.
    copies: BTreeMap<String, Vec<Tensor>>,
    /// Device copies of the `host` tensors that differ from the timed ones. Integer values allow a tighter check, but
    /// draw less power, so they are not timed.
    exact: BTreeMap<String, Tensor>,
    /// The weights of the probes of a file that replaces an op.
    pub probed: Weights,
}

impl Stock {
    /// Makes `host` the op's inputs, and drops the copies of all that changed.
    fn refill(&mut self, op: &Op, given: Option<HostTensors>) {
        // Weights and their scales belong together, so all are kept or none.
        let same = self.key.replace(op.key()) == Some(op.key()) && given.is_none();
        let is_kept = |spec: &TensorSpec| same && op.inputs().contains(spec) && is_weight(op, spec);
        self.host.retain(|name, tensor| is_kept(&tensor.spec(name)));
        self.copies.retain(|name, _| self.host.contains_key(name));
        self.exact.retain(|name, _| self.host.contains_key(name) || op.source().is_some());
        let fresh = given.unwrap_or_else(|| random_inputs_where(op, 0, |spec| !self.host.contains_key(&spec.name)));
        self.host.extend(fresh);
    }
}

/// What a workload is made from, besides its op.
pub struct Material<'a> {
    /// Tensors to use instead of random ones, at the op's sizes.
    pub given: Option<HostTensors>,
    pub routing: &'a Routing,
    pub check: Option<&'a Source>,
    /// With [`Effort::Brief`] it is only checked, and so needs no cold copies.
    pub effort: Effort,
}

impl Material<'_> {
    pub const RANDOM: Material<'static> =
        Material { given: None, routing: &Routing::Uniform, check: None, effort: Effort::Full };
}

pub struct Workload {
    device: Device,
    /// The copies of each of the op's tensors. Call `i` uses copy `i` modulo their number.
    tensors: BTreeMap<String, Vec<Tensor>>,
    exact: BTreeMap<String, Tensor>,
    /// Host buffers for the outputs. They are reused, because allocating would cost more than the copy.
    outputs: HostTensors,
    /// The tensors that a file has beyond those of the op that it replaces. They are not results.
    private: Vec<String>,
    calls: usize,
    /// The fewest calls after which none of the first call's data is in cache.
    cold_calls: usize,
    /// Whether `calls` has been adjusted to the measured time of one call.
    paced: bool,
    scratch: Buffer,
    pub reference: Reference,
}

impl Workload {
    pub fn new(jit: &Jit, op: &Op, material: Material, stock: &mut Stock) -> Result<Workload, Error> {
        let Material { mut given, routing, check, effort } = material;
        let device = jit.device().ok_or_else(|| Error::Input("measuring needs a device".into()))?.clone();
        let (written, op) = (op.outputs(), op.definition());
        let cold: Vec<_> = op.inputs().iter().filter(|spec| is_weight(op, spec) || is_history(op, spec)).collect();
        let cold_bytes: usize = cold.iter().map(|spec| spec.bytes()).sum();
        let coldness = coldness(device.target());
        let copies = match coldness * COLD_BYTES / cold_bytes.max(1) {
            _ if effort == Effort::Brief => 1,
            0 => 1,
            fit => (fit + 1).clamp(FEWEST_COPIES, coldness * MOST_COPIES),
        };
        let draws = if given.is_some() || effort == Effort::Brief { 1 } else { routings(op) };
        check_memory(&device, op, copies.saturating_mul(cold_bytes))?;

        // A file's test data depends on its kernels, so no other row shares it. Tensors that the user gave are the ones
        // timed.
        let (mut own, mut interpreted) = (Stock::default(), None);
        let stock = if op.source().is_some() { &mut own } else { stock };
        if op.source().is_some() {
            let timed = given.get_or_insert_default();
            let data = FileData::new(jit, op, (timed, 0), check, effort)?;
            let FileData { mut tensors, reference } = if effort == Effort::Full { data.telling(op)? } else { data };
            for (name, checked) in op.inputs().iter().filter_map(|spec| tensors.remove_entry(&spec.name)) {
                match timed.get(&name) {
                    None => drop(timed.insert(name, checked)),
                    Some(tensor) if *tensor != checked => drop(stock.exact.insert(name, checked.upload(&device)?)),
                    Some(_) => {}
                }
            }
            interpreted = Some(reference);
        }
        let is_random = given.is_none();
        stock.refill(op, given);
        stock.host.extend(routing.draw(op, 0).map(|ids| (Routing::TENSOR.to_owned(), ids)));
        let mut tensors = BTreeMap::new();
        for spec in op.inputs() {
            let is_routing = spec.elem.is_index();
            let wanted = if cold.contains(&spec) {
                copies
            } else if is_routing {
                draws
            } else {
                1
            };
            let made = stock.copies.entry(spec.name.clone()).or_default();
            let (is_new, host) = (made.is_empty(), stock.host.get_mut(&spec.name).expect("it was just refilled"));
            for copy in made.len() as u64..wanted as u64 {
                let uniform = || random_inputs_where(op, copy, |it| it == spec).remove(&spec.name);
                let drawn = || routing.draw(op, copy).filter(|_| spec.name == Routing::TENSOR).or_else(uniform);
                made.push((is_routing && copy > 0).then(drawn).flatten().as_ref().unwrap_or(host).upload(&device)?);
            }
            if is_new && is_random && make_exact(op, &spec.name, host, 1) {
                stock.exact.insert(spec.name.clone(), host.upload(&device)?);
            }
            tensors.insert(spec.name.clone(), made[..wanted].to_vec());
        }
        for spec in written {
            tensors.insert(spec.name.clone(), vec![device.zeros(spec.elem, &spec.shape)?]);
        }
        let reference = match interpreted {
            Some(interpreted) => Reference::of_file(op, interpreted),
            None => Reference::of_library(op, &stock.host, effort)?,
        };
        let blank = |it: &TensorSpec| HostTensor { elem: it.elem, shape: it.shape.clone(), bytes: vec![0; it.bytes()] };
        let outputs = op.outputs().iter().map(|spec| (spec.name.clone(), blank(spec))).collect();
        let calls = if draws > 1 { copies.max(draws) } else { copies.max(FEWEST_COPIES) };
        let cold_calls = (((coldness * COLD_BYTES) as f64 / routing.bytes(op)).ceil() as usize).max(2);
        let (exact, scratch) = (stock.exact.clone(), device.alloc(0)?);
        let private = written.iter().filter(|spec| !op.outputs().contains(spec)).map(|it| it.name.clone()).collect();
        Ok(Workload { tensors, exact, outputs, private, calls, cold_calls, paced: false, scratch, reference, device })
    }

    /// Runs the op once, on poisoned outputs and scratch memory. The inner result is the reference's verdict. `stock`
    /// must be the one that this workload was made from, and must not have served another shape since.
    pub fn check(&mut self, ready: &Ready, stock: &mut Stock) -> Result<Result<f64, String>, Error> {
        self.make_room(ready)?;
        self.scratch.fill(POISON)?;
        for name in self.outputs.keys().chain(&self.private) {
            let buffer = self.tensors[name][0].buffer();
            self.reference.initial(name).map_or_else(|| buffer.fill(POISON), |initial| buffer.write(&initial.bytes))?;
        }
        let tensors = self.tensors.iter().map(|(name, it)| (name.as_str(), self.exact.get(name).unwrap_or(&it[0])));
        self.device.run(&ready.bind(&tensors.collect::<Vec<_>>(), &self.scratch)?)?;
        for (name, output) in &mut self.outputs {
            self.tensors[name][0].buffer().read_into(&mut output.bytes)?;
        }
        Ok(self.reference.judge(&self.outputs, &mut stock.host))
    }

    /// A timer over all the copies and routings, for an op that has been [checked](Workload::check).
    pub fn timer(&mut self, ready: &Ready) -> Result<Timer, Error> {
        self.timer_of(ready, usize::MAX)
    }

    /// A timer over just enough copies to keep the weights cold.
    pub fn brief_timer(&mut self, ready: &Ready) -> Result<Timer, Error> {
        self.timer_of(ready, self.cold_calls)
    }

    fn timer_of(&mut self, ready: &Ready, most_calls: usize) -> Result<Timer, Error> {
        self.make_room(ready)?;
        if !std::mem::replace(&mut self.paced, true) {
            let (launches, start) = (self.bind(ready, 0)?, Instant::now());
            // Also use the wall time, because a simulated device's clock does not show how long the host waits.
            let call =
                self.device.time(|| self.device.run(&launches))?.max(start.elapsed().saturating_sub(LONGEST_REPLAY));
            self.calls = (LONGEST_REPLAY.div_duration_f64(call) as usize).clamp(1, self.calls);
        }
        let calls = (0..self.calls.min(most_calls)).map(|call| self.bind(ready, call));
        Timer::new(&self.device, calls.collect::<Result<_, _>>()?)
    }

    fn make_room(&mut self, ready: &Ready) -> Result<(), Error> {
        if self.scratch.len() < ready.scratch_bytes() {
            self.scratch = self.device.alloc(ready.scratch_bytes())?;
        }
        Ok(())
    }

    fn bind(&self, ready: &Ready, call: usize) -> Result<Vec<Launch>, Error> {
        let tensors = self.tensors.iter().map(|(name, copies)| (name.as_str(), &copies[call % copies.len()]));
        ready.bind(&tensors.collect::<Vec<_>>(), &self.scratch)
    }
}

/// How many times [`COLD_BYTES`] it takes to fill the target's largest cache four times over.
fn coldness(target: &Target) -> usize {
    (4 * target.gpu().map_or(0, |gpu| gpu.outer_cache_bytes as usize)).div_ceil(COLD_BYTES).max(1)
}

/// Whether an input is a weight, which means that its shape does not depend on the token count.
pub fn is_weight(op: &Op, spec: &TensorSpec) -> bool {
    let other = op.with_tokens(if op.tokens() == 1 { 2 } else { 1 });
    !spec.elem.is_index() && !is_history(op, spec) && other.is_ok_and(|other| other.inputs().contains(spec))
}

/// Whether an input is the KV cache, which in a real run is as cold as the weights.
fn is_history(op: &Op, spec: &TensorSpec) -> bool {
    op.source().is_none() && ["keys", "values", "key_scales", "value_scales"].contains(&spec.name.as_str())
}

/// How many draws of the routing it takes for one call's experts to be cold in the next.
fn routings(op: &Op) -> usize {
    match op.name() {
        "moe" if op.tokens() <= 16 => 16,
        "moe" => 3,
        _ => 1,
    }
}

/// Refuses a workload that cannot fit in memory, before the process is killed for it.
pub fn check_memory(device: &Device, op: &Op, copied_bytes: usize) -> Result<(), Error> {
    let once = op.inputs().iter().chain(op.outputs()).map(TensorSpec::bytes).fold(0, usize::saturating_add);
    // The host keeps a copy of everything, which on a CPU is in the same memory.
    let needed = once.saturating_mul(if device.info().kind == Kind::Cpu { 2 } else { 1 }).saturating_add(copied_bytes);
    let memory = device.info().memory_bytes;
    if needed as u64 > memory {
        let (needed, memory) = (needed >> 20, memory >> 20);
        return Err(Error::Input(format!("measuring `{}` takes {needed} MiB, and the device has {memory}", op.key())));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copies_outgrow_an_instinct_cards_cache() {
        let mebibytes = |name| (coldness(&Target::gpu_named(name).unwrap()) * COLD_BYTES) >> 20;
        assert_eq!(["sm_90a", "gfx1201", "gfx942", "gfx950"].map(mebibytes), [256, 256, 1024, 1024]);
    }
}
