//! How a check runs an op: every tensor has guard bands, outputs and scratch are poisoned, and inputs must not change.

use crate::{Options, Progress};
use rand::SeedableRng;
use std::cell::OnceCell;
use std::sync::{Mutex, MutexGuard, PoisonError};
use tilewright_device::{Buffer, Device, Launch, Tensor};
use tilewright_jit::Jit;
use tilewright_ops::{HostTensor, HostTensors, Op, Ready, TensorSpec};
use tilewright_reference::Random;

/// NaN in every float type, and -1 as an integer. It also surrounds inputs, so a stray read shows in the result.
pub(crate) const POISON: u8 = 0xff;
/// The guard byte around written tensors. It differs from poison, so that a stray write of NaN is detected too.
const FENCE: u8 = 0xa5;
const GUARD_BYTES: usize = 4096;

/// Why a check did not pass.
#[derive(Debug)]
pub(crate) enum Stop {
    Failed(String),
    /// It does not apply to this device.
    Skipped(String),
    /// It applies, but could not have detected its fault.
    Blind(String),
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Stop {
        Stop::Failed(error.to_string())
    }
}

pub(crate) type Tried<T> = Result<T, Stop>;

/// Adds to a failure the op's shape and its kernels' schedules.
pub(crate) fn blame<T>(op: &Op, ready: &Ready, attempt: impl FnOnce() -> Tried<T>) -> Tried<T> {
    attempt().map_err(|stop| match stop {
        Stop::Failed(why) => {
            let kernels = ready.reports().into_iter().map(|kernel| format!("; {} {}", kernel.name, kernel.schedule));
            Stop::Failed(format!("{why} [{} tokens={}{}]", op.key(), op.tokens(), kernels.collect::<String>()))
        }
        skipped => skipped,
    })
}

/// What one check has to work with.
pub(crate) struct Rig<'a> {
    pub jit: &'a Jit,
    pub options: &'a Options,
    device: &'a Device,
    name: &'a str,
    turns: &'a Mutex<()>,
    turn: OnceCell<MutexGuard<'a, ()>>,
    progress: &'a (dyn Fn(Progress) + Sync),
}

impl<'a> Rig<'a> {
    pub fn new(
        jit: &'a Jit,
        device: &'a Device,
        options: &'a Options,
        name: &'a str,
        turns: &'a Mutex<()>,
        progress: &'a (dyn Fn(Progress) + Sync),
    ) -> Rig<'a> {
        Rig { jit, options, device, name, turns, turn: OnceCell::new(), progress }
    }

    /// A generator that depends only on the check's name and the seed, whichever other checks run.
    pub fn random(&self) -> Random {
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Random::seed_from_u64(self.name.bytes().fold(self.options.seed, mix))
    }

    /// Takes the device exclusively, from the first call until the check ends. So a check should compile before calling
    /// it.
    pub fn device(&self) -> &'a Device {
        self.turn.get_or_init(|| {
            let turn = self.turns.lock().unwrap_or_else(PoisonError::into_inner);
            (self.progress)(Progress::Launching(self.name));
            turn
        });
        self.device
    }

    /// Puts an op's tensors on the device. An output starts as poison unless `inputs` has it.
    pub fn place<'i>(&self, op: &Op, ready: &Ready, inputs: &'i HostTensors) -> Tried<Placed<'i>> {
        let device = self.device();
        let guard = if self.options.guards { GUARD_BYTES } else { 0 };
        let read_only = op.inputs().iter().map(|spec| (spec, Use::Input));
        let outputs = op.outputs().iter().map(|spec| (spec, Use::Output));
        let scratch = ready.scratch().iter().map(|spec| (spec, Use::Scratch));
        let place = |(spec, role): (&TensorSpec, Use)| {
            let whole = device.alloc(spec.bytes() + 2 * guard)?;
            whole.fill(role.guard_byte())?;
            let tensor = whole.slice(guard, spec.bytes())?.tensor(spec.elem, &spec.shape)?;
            let guarded = Guarded { name: spec.name.clone(), role, tensor, whole, guard };
            guarded.reset(inputs, POISON).map(|()| guarded)
        };
        let tensors = read_only.chain(outputs).chain(scratch).map(place).collect::<Tried<Vec<_>>>()?;
        let named: Vec<_> = tensors.iter().map(|it| (it.name.as_str(), &it.tensor)).collect();
        let launches = ready.bind(&named, &device.alloc(0)?)?;
        Ok(Placed { device: device.clone(), inputs, tensors, launches })
    }

    /// One run, with all of [`Placed::inspect`]'s checks. It is a graph, in which kernels load early what they can.
    pub fn run(&self, op: &Op, ready: &Ready, inputs: &HostTensors) -> Tried<HostTensors> {
        let placed = self.place(op, ready, inputs)?;
        let outputs = placed.replay()?;
        placed.inspect().map(|()| outputs)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Input,
    Output,
    Scratch,
}

impl Use {
    fn guard_byte(self) -> u8 {
        if self == Use::Input { POISON } else { FENCE }
    }
}

struct Guarded {
    name: String,
    role: Use,
    tensor: Tensor,
    /// The tensor with `guard` bytes before and after it.
    whole: Buffer,
    guard: usize,
}

impl Guarded {
    fn reset(&self, inputs: &HostTensors, dirt: u8) -> Tried<()> {
        match inputs.get(&self.name) {
            Some(given) => self.tensor.write(&given.bytes)?,
            None => self.tensor.buffer().fill(if self.role == Use::Scratch { dirt } else { POISON })?,
        }
        Ok(())
    }

    fn check_guards(&self) -> Tried<()> {
        let end = self.whole.len() - self.guard;
        // A slice must be aligned, so the one after the tensor may start inside it.
        let inside = end % tilewright_device::ALIGNMENT;
        let before = self.whole.slice(0, self.guard)?.read()?;
        let after = self.whole.slice(end - inside, inside + self.guard)?.read()?;
        let stray = |byte: &u8| *byte != self.role.guard_byte();
        let before = before.iter().rev().position(stray).map(|distance| (distance, "before"));
        match before.or_else(|| after[inside..].iter().position(stray).map(|distance| (distance, "after"))) {
            Some((distance, side)) => {
                Err(Stop::Failed(format!("byte {} {side} `{}` was written", distance + 1, self.name)))
            }
            None => Ok(()),
        }
    }
}

/// An op that is bound to its tensors, and can run any number of times.
pub(crate) struct Placed<'i> {
    device: Device,
    inputs: &'i HostTensors,
    tensors: Vec<Guarded>,
    launches: Vec<Launch>,
}

impl Placed<'_> {
    /// Gives the outputs.
    pub fn run(&self) -> Tried<HostTensors> {
        self.device.run(&self.launches)?;
        self.outputs()
    }

    fn replay(&self) -> Tried<HostTensors> {
        let graph = self.device.graph(self.launches.clone())?;
        graph.run()?;
        self.outputs()
    }

    fn outputs(&self) -> Tried<HostTensors> {
        let outputs = self.tensors.iter().filter(|it| it.role == Use::Output);
        outputs.map(|it| Ok((it.name.clone(), HostTensor::download(&it.tensor)?))).collect()
    }

    /// Runs again as a graph, from the same start, except that each byte of the scratch memory is `dirt`.
    pub fn rerun(&self, dirt: u8) -> Tried<HostTensors> {
        self.tensors.iter().filter(|it| it.role != Use::Input).try_for_each(|it| it.reset(self.inputs, dirt))?;
        self.replay()
    }

    /// Fails if a guard band or an input has changed.
    pub fn inspect(&self) -> Tried<()> {
        for it in &self.tensors {
            it.check_guards()?;
            if it.role == Use::Input && it.tensor.buffer().read()? != self.inputs[&it.name].bytes {
                return Err(Stop::Failed(format!("the input `{}` was written", it.name)));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tilewright_ir::Elem;

    #[test]
    fn a_guard_band_notices_one_byte_on_either_side() {
        let whole = Device::interpreter().alloc(32 + 5 + 32).unwrap();
        let tensor = whole.slice(32, 5).unwrap().tensor(Elem::U8, &[5]).unwrap();
        let guarded = Guarded { name: "out".into(), role: Use::Output, tensor, whole: whole.clone(), guard: 32 };
        let complaint = |place: usize| {
            let mut bytes = [FENCE; 69];
            bytes[place] = 0;
            whole.write(&bytes).unwrap();
            if let Err(Stop::Failed(why)) = guarded.check_guards() { why } else { String::new() }
        };
        let expected = ["byte 1 before `out` was written", "", "", "byte 1 after `out` was written"];
        assert_eq!([31, 32, 36, 37].map(complaint), expected);
    }
}
