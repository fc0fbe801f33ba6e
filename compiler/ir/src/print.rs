//! The IR as text, which [`parse`](crate::parse()) reads back. Source lines are left out.
//!
//! Values are numbered in the order of the text, so it does not depend on what passes left in the arena. Scalar
//! constants and arguments stand where they are used. In a view, `%1..+64` is a span, `%1..+64<%2` one with an end,
//! and `[%3]` a gather. A kernel that does not verify still prints.

use crate::{
    AccessMode, AtomicOp, Dim, Elem, Engine, Index, Inst, Kernel, MmaPlan, Op, Operand, Partition, Region, Scalar, Slot,
};
use crate::{Columns, Strip, TmemOp, TmemOperand, Value, View};
use cranelift_entity::SecondaryMap;
use std::fmt;

pub(crate) struct Printer<'k> {
    kernel: &'k Kernel,
    names: SecondaryMap<Value, Option<String>>,
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

fn flag(is_set: bool, text: &str) -> &str {
    if is_set { text } else { "" }
}

fn lower(name: impl fmt::Debug) -> String {
    format!("{name:?}").to_lowercase()
}

fn literal(scalar: Scalar) -> String {
    match scalar.elem {
        Elem::Bool | Elem::I32 | Elem::F32 => scalar.to_string(),
        elem => format!("{elem}({scalar})"),
    }
}

impl<'k> Printer<'k> {
    pub(crate) fn new(kernel: &'k Kernel) -> Printer<'k> {
        let mut printer = Printer { kernel, names: SecondaryMap::new() };
        let mut fresh = (0..).map(|number| format!("%{number}"));
        for inst in kernel.walk(kernel.body) {
            let data = &kernel.insts[inst];
            let params = data.op.regions().into_iter().flat_map(|region| &kernel.regions[region].params);
            for &value in data.results.iter().chain(params) {
                printer.names[value] = printer.inline(&data.op).or_else(|| fresh.next());
            }
        }
        printer
    }

    fn inline(&self, op: &Op) -> Option<String> {
        match op {
            Op::Const(scalar) => Some(literal(*scalar)),
            Op::Arg(arg) => self.kernel.args.get(*arg).map(|arg| arg.name.clone()),
            _ => None,
        }
    }

    pub(crate) fn name(&self, value: Value) -> String {
        self.names[value].clone().unwrap_or_else(|| format!("undefined({value})"))
    }

    fn names(&self, values: &[Value]) -> String {
        list(values.iter().map(|&value| self.name(value)))
    }

    fn ty(&self, value: Value) -> String {
        let layout = self.kernel.layout(value).map(|layout| format!(" {layout}")).unwrap_or_default();
        format!("{}{layout}", self.kernel.ty(value))
    }

    fn view(&self, view: &View) -> String {
        let index = view.index.iter().map(|index| match *index {
            Index::At(value) => self.name(value),
            Index::Span { start, len, end: None } => format!("{}..+{len}", self.name(start)),
            Index::Span { start, len, end: Some(end) } => format!("{}..+{len}<{}", self.name(start), self.name(end)),
            Index::Gather(value) => format!("[{}]", self.name(value)),
        });
        let tensor = self.kernel.tensors.get(view.tensor).map_or("undefined", |tensor| &tensor.name);
        let condition = view.only_if.map(|condition| format!(" if {}", self.name(condition)));
        let AccessMode { width, is_realigned, evicts_first, run, is_scattered } = view.mode;
        let width = if width == 1 { String::new() } else { format!(" by {width}") };
        let flags = [
            flag(view.is_paired, " paired"),
            flag(is_realigned, " realigned"),
            flag(evicts_first, " evict_first"),
            flag(is_scattered, " scattered"),
        ]
        .concat();
        let run = if run == 1 { String::new() } else { format!(" run {run}") };
        format!("{tensor}[{}]{}{width}{run}{flags}", list(index), condition.unwrap_or_default())
    }

    fn slot(&self, Slot { buffer, slot }: Slot) -> String {
        slot.map_or_else(|| buffer.to_string(), |slot| format!("{buffer}[{}]", self.name(slot)))
    }

    fn operand(&self, operand: Operand) -> String {
        match operand {
            Operand::Registers(value) => self.name(value),
            Operand::Shared { slot, transposed } => self.slot(slot) + if transposed { ".T" } else { "" },
        }
    }

    /// Each parameter of a loop with its count (the first `indices` of them) or its first value.
    fn loop_head(&self, body: Region, operands: &[Value], indices: usize) -> String {
        let pairs = self.kernel.regions[body].params.iter().zip(operands).enumerate();
        list(pairs.map(|(i, (&param, &operand))| {
            format!("{} {} {}", self.name(param), if i < indices { '<' } else { '=' }, self.name(operand))
        }))
    }

    fn operation(&self, op: &Op) -> String {
        let operands = op.operands();
        let plain = |name: &str| format!("{name} {}", self.names(&operands)).trim_end().to_owned();
        match op {
            Op::Const(scalar) => literal(*scalar),
            Op::Arg(arg) => self.inline(op).unwrap_or_else(|| format!("undefined({arg})")),
            Op::Iota => plain("iota"),
            Op::Unary(op, _) => plain(&lower(op)),
            Op::Binary(op, ..) => plain(&lower(op)),
            Op::Compare(op, ..) => plain(&lower(op)),
            Op::Fma(..) => plain("fma"),
            Op::Select(..) => plain("select"),
            Op::Cast(_) => plain("cast"),
            Op::Bitcast(_) => plain("bitcast"),
            Op::Halve(_) => plain("halve"),
            Op::Broadcast { axes, .. } if axes.is_empty() => plain("splat"),
            Op::Broadcast { axes, .. } => format!("{} axes {axes:?}", plain("broadcast")),
            Op::Transpose { axes, .. } => format!("{} axes {axes:?}", plain("transpose")),
            Op::Reshape(_) => plain("reshape"),
            Op::Reduce { op, axis, .. } => format!("reduce.{} axis {axis}", plain(&lower(op))),
            Op::Scan { axis, .. } => format!("{} axis {axis}", plain("scan")),
            Op::Dot { .. } => plain("dot"),
            Op::Dequantize { .. } => plain("dequantize"),
            Op::SharedLoad(slot) => format!("load.shared {}", self.slot(*slot)),
            Op::ClusterSum(_) => plain("cluster_sum"),
            Op::WorkspaceSum { parts, .. } => format!("{} parts {parts}", plain("workspace_sum")),
            Op::BlockScaledMma { plan, .. } => format!("{} {}", plain("mma.block_scaled"), instruction(plan)),
            &Op::LoadOperand { from: slot, transposed, side, part, ref plan } => {
                let operand = self.operand(Operand::Shared { slot, transposed });
                format!("load_operand {operand} side {side} part {part:?} {}", instruction(plan))
            }
            Op::ScaledMma { a, b, scale, acc, plan } => {
                let (a, b, how) = (self.operand(*a), self.operand(*b), instruction(plan));
                format!("mma.scaled {a}, {b}, {} {how}", self.names(&[*scale, *acc]))
            }
            Op::StripMma { a, b, strip, plan } => {
                format!("mma.strip {}, {} {}", self.operand(*a), self.operand(*b), part(strip, plan))
            }
            Op::AddStrip { strip, plan, .. } => format!("{} {}", plain("add_strip"), part(strip, plan)),
            Op::LoadBand { from, band, plan } => {
                format!("load_band {} band {band} {}", self.slot(*from), instruction(plan))
            }
            Op::Load(view) => format!("load {}", self.view(view)),
            Op::Store(view, value) => format!("store {}, {}", self.view(view), self.name(*value)),
            Op::Atomic(view, value, AtomicOp::CompareSwap(expected)) => {
                format!("atomic_cas {}, {}", self.view(view), self.names(&[*value, *expected]))
            }
            Op::Atomic(view, value, AtomicOp::Wait(patience)) => {
                format!("atomic_wait {}, {}", self.view(view), self.names(&[*value, *patience]))
            }
            Op::Atomic(view, value, op) => format!("atomic_{} {}, {}", lower(op), self.view(view), self.name(*value)),
            Op::BreakIf(_) => plain("break_if"),
            Op::For { body, .. } => format!("for {}", self.loop_head(*body, &operands, 1)),
            Op::If { .. } => plain("if"),
            Op::CheckCount(_) => plain("check_count"),
            Op::Tiles { body, counts } => format!("tiles {}", self.loop_head(*body, counts, counts.len())),
            Op::BlockId => plain("block_id"),
            Op::BlockCount => plain("block_count"),
            Op::Partitions(_) => plain("partitions"),
            Op::Convert(_) => plain("convert"),
            Op::AwaitPrevious => plain("await_previous"),
            Op::AreSettled(tensors) => {
                let names: Vec<_> = tensors.iter().map(|&tensor| self.kernel.tensors[tensor].name.as_str()).collect();
                format!("are_settled {}", names.join(", "))
            }
            Op::AwaitWriters(tensor) => format!("await_writers {}", self.kernel.tensors[*tensor].name),
            Op::Reserve(pipeline) => format!("reserve {pipeline}"),
            Op::StopsReserving { pipeline, bytes } => format!("stops_reserving {pipeline} bytes {bytes}"),
            Op::WasReserved(pipeline) => format!("was_reserved {pipeline}"),
            Op::LaunchDependents => plain("launch_dependents"),
            Op::TakeTurn => plain("take_turn"),
            Op::PassTurn => plain("pass_turn"),
            Op::Stagger => plain("stagger"),
            Op::Unstagger => plain("unstagger"),
            Op::Interleave => plain("interleave"),
            Op::Prefetch { from, buffer, multicast } => {
                format!("prefetch{} {} for {buffer}", flag(*multicast, ".multicast"), self.view(from))
            }
            Op::Claim { first, stride, count, body } => {
                format!(
                    "claim {} from {} of {}",
                    self.loop_head(*body, &[*count], 1),
                    self.name(*first),
                    self.name(*stride)
                )
            }
            Op::Barrier => plain("barrier"),
            Op::Acquire(pipeline) => format!("acquire {pipeline}"),
            Op::Copy { from, to, engine } => {
                let engine = match engine {
                    Engine::Tma { multicast: true } => "multicast",
                    Engine::Tma { multicast: false } => "tma",
                    Engine::Async => "async",
                    Engine::Tdm => "tdm",
                    Engine::Threads => "threads",
                };
                format!("copy.{engine} {} to {}", self.view(from), self.slot(*to))
            }
            Op::Commit(pipeline) => format!("commit {pipeline}"),
            Op::Wait(pipeline) => format!("wait {pipeline}"),
            Op::Peek(pipeline) => format!("peek {pipeline}"),
            Op::Release(pipeline) => format!("release {pipeline}"),
            Op::PipelineBarrier { pipeline, pending: None } => format!("barrier {pipeline}"),
            Op::PipelineBarrier { pipeline, pending: Some(pending) } => format!("barrier {pipeline} pending {pending}"),
            Op::SharedStore { value, to } => format!("store.shared {} to {}", self.name(*value), self.slot(*to)),
            Op::Mma { a, b, scales, acc, plan } => {
                let (a, b, how) = (self.operand(*a), self.operand(*b), instruction(plan));
                let scales = scales.map(|it| format!(" scales {}", self.names(&it))).unwrap_or_default();
                format!("mma {a}, {b}, {}{scales} {how}", self.name(*acc))
            }
            Op::Tmem(op) => self.tmem(op),
            Op::MmaWait { pending, .. } => format!("{} pending {pending}", plain("mma_wait")),
            Op::TmaStore { to, value, staging, plan } => {
                format!("store.tma {}, {} through {staging} {}", self.view(to), self.name(*value), instruction(plan))
            }
        }
    }

    fn tmem(&self, op: &TmemOp) -> String {
        let run = |Columns { first, count }| format!("columns {:?}", [first, count]);
        match *op {
            TmemOp::Allocate(count) => format!("tmem.allocate columns {count}"),
            TmemOp::Free => "tmem.free".into(),
            TmemOp::Store { value, to, role, ref plan } => {
                format!("tmem.store {} to {} as {} {}", self.name(value), run(to), lower(role), instruction(plan))
            }
            TmemOp::Load { from, ref plan } => format!("tmem.load {} {}", run(from), instruction(plan)),
            TmemOp::Mma { operands, scales, sums, adds, ref plan } => {
                let operands = list(operands.into_iter().map(|operand| match operand {
                    TmemOperand::Shared { slot, transposed } => self.operand(Operand::Shared { slot, transposed }),
                    TmemOperand::Held(columns) => run(columns),
                }));
                let scales = scales.map(|[a, b]| format!(" scales {}, {}", run(a), run(b))).unwrap_or_default();
                format!("tmem.mma {operands}{scales} to {}{} {}", run(sums), flag(adds, " adding"), instruction(plan))
            }
        }
    }

    /// An instruction without its regions.
    pub(crate) fn heading(&self, inst: Inst) -> String {
        let data = &self.kernel.insts[inst];
        let operation = self.operation(&data.op);
        if data.results.is_empty() {
            return operation;
        }
        let types = list(data.results.iter().map(|&value| self.ty(value)));
        format!("{} = {operation} : {types}", self.names(&data.results))
    }

    fn region(&self, f: &mut fmt::Formatter<'_>, region: Region, depth: usize) -> fmt::Result {
        let (region, indent) = (&self.kernel.regions[region], "  ".repeat(depth));
        for &inst in &region.insts {
            match &self.kernel.insts[inst].op {
                op if self.inline(op).is_some() => {}
                Op::Partitions(partitions) => {
                    partitions.iter().try_for_each(|partition| self.partition(f, partition, depth))?
                }
                op if op.regions().is_empty() => writeln!(f, "{indent}{}", self.heading(inst))?,
                op => {
                    writeln!(f, "{indent}{} {{", self.heading(inst))?;
                    for (i, inner) in op.regions().into_iter().enumerate() {
                        let data = &self.kernel.regions[inner];
                        if i > 0 && data.insts.len() + data.yields.len() > 0 {
                            writeln!(f, "{indent}}} else {{")?;
                        }
                        self.region(f, inner, depth + 1)?;
                    }
                    writeln!(f, "{indent}}}")?;
                }
            }
        }
        if region.yields.is_empty() { Ok(()) } else { writeln!(f, "{indent}yield {}", self.names(&region.yields)) }
    }

    fn partition(&self, f: &mut fmt::Formatter<'_>, partition: &Partition, depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        let registers = partition.registers.map(|registers| format!(" registers {registers}")).unwrap_or_default();
        writeln!(f, "{indent}partition warps {}..+{}{registers} {{", partition.first_warp, partition.warps)?;
        self.region(f, partition.body, depth + 1)?;
        writeln!(f, "{indent}}}")
    }

    fn parameters(&self) -> String {
        let kernel = self.kernel;
        let dim = |dim: &Dim| match *dim {
            Dim::Static(size) => size.to_string(),
            Dim::Dynamic(arg) => self.operation(&Op::Arg(arg)),
        };
        let tensors = kernel.tensors.values().map(|tensor| {
            let mutable = if tensor.mutable { "mut " } else { "" };
            let strides = tensor
                .strides
                .as_ref()
                .map(|it| format!(" by [{}]{}", list(it.pitches.iter().map(dim)), flag(it.is_aligned, " aligned")));
            let (dims, strides) = (list(tensor.dims.iter().map(dim)), strides.unwrap_or_default());
            format!("{}: {mutable}[{dims}] {}{strides}", tensor.name, tensor.elem)
        });
        let scalars = kernel.args.values().filter(|arg| !arg.is_dim).map(|arg| format!("{}: {}", arg.name, arg.elem));
        list(tensors.chain(scalars))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let printer = Printer::new(self);
        let cluster = if self.cluster == 1 { String::new() } else { format!(" cluster {}", self.cluster) };
        writeln!(f, "kernel {}({}){cluster} {{", self.name, printer.parameters())?;
        for arg in self.args.values().filter(|arg| arg.is_dim) {
            let multiple = if arg.multiple == 1 { String::new() } else { format!(" by {}", arg.multiple) };
            writeln!(f, "  dyn {}{multiple}", arg.name)?;
        }
        for (pipeline, data) in self.pipelines.iter() {
            let flags = [flag(data.clustered, ", clustered"), flag(data.local, ", local")].concat();
            writeln!(f, "  {pipeline}: {} slots{flags}", data.slots)?;
        }
        for (buffer, data) in self.buffers.iter() {
            let (shape, swizzle) = ([data.rows, data.columns], data.swizzle);
            write!(f, "  {buffer}: {shape:?} {}, swizzle {swizzle}, at {}", data.elem, data.offset)?;
            if data.pad != 0 {
                write!(f, ", pad {}", data.pad)?;
            }
            if data.slots != 1 {
                write!(f, ", {} slots {} apart", data.slots, data.stride)?;
            }
            writeln!(f, "{}", data.pipeline.map(|pipeline| format!(", in {pipeline}")).unwrap_or_default())?;
        }
        printer.region(f, self.body, 1)?;
        writeln!(f, "}}")
    }
}

/// As in `(#0 m64 n256 of [128, 256, 64] on [2, 1])`: the instruction's index in the target's table, its M and N, the
/// dot's M, N and K, and the grid of warps or warpgroups.
fn instruction(
    &MmaPlan { instruction, swap, shape: [m, n], depth, groups, rows, columns, run, is_paired }: &MmaPlan,
) -> String {
    let run = run.map(|run| format!(" run {run}")).unwrap_or_default();
    format!(
        "(#{instruction} m{rows} n{columns} of {:?} on {groups:?}{}{run}{})",
        [m, n, depth],
        flag(swap, " swapped"),
        flag(is_paired, " paired")
    )
}

fn part(Strip { band, column, set }: &Strip, plan: &MmaPlan) -> String {
    format!("band {band} column {column} set {set} {}", instruction(plan))
}
