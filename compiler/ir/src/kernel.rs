//! The arena that holds one kernel.

use crate::message::Message;
use crate::{AtomicOp, Type, View};
use crate::{Buffer, BufferData, Dim, Elem, Few, Index, Layout, Op, Pipeline, PipelineData, Scalar, Shape, TensorData};
use cranelift_entity::{PrimaryMap, entity_impl};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// An SSA value.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "v");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Inst(u32);
entity_impl!(Inst, "inst");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Region(u32);
entity_impl!(Region, "region");

/// A tensor parameter, numbered in the order of the source.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Tensor(u32);
entity_impl!(Tensor, "tensor");

/// A run-time scalar: a dynamic dimension or a scalar parameter.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arg(u32);
entity_impl!(Arg, "arg");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArgData {
    pub name: String,
    /// `I32`, `I64` or `F32`.
    pub elem: Elem,
    /// Whether this is the size of an axis, and so lies in `0..=MAX_DIM`.
    pub is_dim: bool,
    /// The kernel is compiled only for multiples of this.
    pub multiple: u32,
}

/// The line of the kernel's source file that an instruction came from, counted from 1; 0 if there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Line(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Def {
    Result(Inst, usize),
    Param(Region, usize),
}

#[derive(Clone, Debug)]
struct ValueData {
    ty: Type,
    def: Def,
    layout: Option<Layout>,
}

#[derive(Clone, Debug)]
pub struct InstData {
    pub op: Op,
    pub results: Few<Value>,
    pub line: Line,
}

/// A straight list of instructions, which sees the values defined before it in the regions around it.
#[derive(Clone, Debug, Default)]
pub struct RegionData {
    pub params: Vec<Value>,
    pub insts: Vec<Inst>,
    pub yields: Vec<Value>,
}

/// One kernel. Only what is reachable from `body` counts: passes leave dead instructions in the arena.
#[derive(Clone, Debug)]
pub struct Kernel {
    pub name: String,
    /// The path of its source file, for line information in profilers.
    pub file: Option<String>,
    pub tensors: PrimaryMap<Tensor, TensorData>,
    pub args: PrimaryMap<Arg, ArgData>,
    pub body: Region,
    pub insts: PrimaryMap<Inst, InstData>,
    pub regions: PrimaryMap<Region, RegionData>,
    values: PrimaryMap<Value, ValueData>,
    pub buffers: PrimaryMap<Buffer, BufferData>,
    pub pipelines: PrimaryMap<Pipeline, PipelineData>,
    /// Blocks per cluster.
    pub cluster: u32,
    pub messages: Vec<Message>,
}

impl Kernel {
    pub fn new(name: &str) -> Kernel {
        let mut regions = PrimaryMap::new();
        Kernel {
            name: name.to_owned(),
            file: None,
            tensors: PrimaryMap::new(),
            args: PrimaryMap::new(),
            body: regions.push(RegionData::default()),
            insts: PrimaryMap::new(),
            regions,
            values: PrimaryMap::new(),
            buffers: PrimaryMap::new(),
            pipelines: PrimaryMap::new(),
            cluster: 1,
            messages: Vec::new(),
        }
    }

    pub fn ty(&self, value: Value) -> &Type {
        &self.values[value].ty
    }

    pub fn def(&self, value: Value) -> Def {
        self.values[value].def
    }

    /// Which thread holds which element. Every tile of a scheduled kernel has a layout; a scalar has none, and is
    /// held by all threads.
    pub fn layout(&self, value: Value) -> Option<&Layout> {
        self.values[value].layout.as_ref()
    }

    pub fn set_layout(&mut self, value: Value, layout: Layout) {
        self.values[value].layout = Some(layout);
    }

    /// The operation that gives `value`, unless it is a region's parameter.
    pub fn op_of(&self, value: Value) -> Option<&Op> {
        match self.def(value) {
            Def::Result(inst, _) => Some(&self.insts[inst].op),
            Def::Param(..) => None,
        }
    }

    /// The value of every element, if `value` is a constant or a broadcast of one.
    pub fn constant(&self, value: Value) -> Option<Scalar> {
        match self.op_of(value)? {
            Op::Const(scalar) => Some(*scalar),
            Op::Broadcast { value, .. } => self.constant(*value),
            _ => None,
        }
    }

    /// Whether `value` is a constant whose bits are all zero.
    pub fn is_zero(&self, value: Value) -> bool {
        self.constant(value).is_some_and(|scalar| scalar.bits == 0)
    }

    /// The type of the tile that a view reads or writes.
    pub fn view_type(&self, view: &View) -> Type {
        let mut shape = Shape::SCALAR;
        let mut gathers = 0;
        for index in &view.index {
            gathers += usize::from(matches!(index, Index::Gather(_)));
            match index {
                Index::At(_) => {}
                Index::Span { len, .. } => shape.push(*len),
                Index::Gather(_) if view.is_paired && gathers > 1 => {}
                Index::Gather(positions) => self.ty(*positions).shape.iter().for_each(|&len| shape.push(len)),
            }
        }
        Type { elem: self.tensors[view.tensor].elem, shape }
    }

    /// For each index of a view, the axes of its tile that it runs along.
    pub fn view_axes(&self, view: &View) -> Few<Range<usize>> {
        let (mut next, mut paired) = (0, None);
        let mut take = |rank: usize| (next..next + rank, next += rank).0;
        let axes = view.index.iter().map(|index| match *index {
            Index::At(_) => take(0),
            Index::Span { .. } => take(1),
            Index::Gather(it) if view.is_paired => paired.get_or_insert_with(|| take(self.ty(it).shape.len())).clone(),
            Index::Gather(it) => take(self.ty(it).shape.len()),
        });
        axes.collect()
    }

    /// The condition of the [`Op::BreakIf`] in a loop's body, if it has one.
    pub fn break_of(&self, body: Region) -> Option<Value> {
        let condition = |&inst: &Inst| if let Op::BreakIf(it) = self.insts[inst].op { Some(it) } else { None };
        self.regions[body].insts.iter().rev().find_map(condition)
    }

    /// A number that an axis's size is known to be a multiple of.
    pub fn known_multiple(&self, dim: Dim) -> u32 {
        match dim {
            Dim::Static(size) => size,
            Dim::Dynamic(arg) => self.args[arg].multiple,
        }
    }

    /// Whether it signals or waits, and so works with a launch that runs at the same time.
    pub fn has_peers(&self) -> bool {
        self.ops(self.body).any(|op| matches!(op, Op::Atomic(_, _, AtomicOp::Signal | AtomicOp::Wait(_))))
    }

    /// The tensors of which it asks whether they are [settled](Op::AreSettled), in order.
    pub fn watched(&self) -> Vec<Tensor> {
        let asks = |op: &Op, tensor: &Tensor| match op {
            Op::AreSettled(tensors) => tensors.contains(tensor),
            Op::AwaitWriters(own) => own == tensor,
            _ => false,
        };
        self.tensors.keys().filter(|tensor| self.ops(self.body).any(|op| asks(op, tensor))).collect()
    }

    /// The tensors that may change during a launch, with repeats: those that it writes, and those that its peers could.
    pub fn changing_tensors(&self) -> Vec<Tensor> {
        if self.has_peers() {
            return self.tensors.keys().filter(|&tensor| self.tensors[tensor].mutable).collect();
        }
        self.ops(self.body).filter(|op| op.writes_tensor()).filter_map(Op::view).map(|view| view.tensor).collect()
    }

    pub fn is_scheduled(&self) -> bool {
        self.regions[self.body].insts.iter().any(|&inst| matches!(self.insts[inst].op, Op::Partitions(_)))
    }

    /// Makes an empty region that no instruction owns yet.
    pub fn new_region(&mut self, params: &[Type]) -> Region {
        let region = self.regions.push(RegionData::default());
        self.regions[region].params = self.new_values(params, |i| Def::Param(region, i)).into_vec();
        region
    }

    /// Makes an instruction that no region holds yet.
    pub fn new_inst(&mut self, op: Op, results: &[Type], line: Line) -> Inst {
        let inst = self.insts.push(InstData { op, results: Few::new(), line });
        self.insts[inst].results = self.new_values(results, |i| Def::Result(inst, i));
        inst
    }

    /// Makes a value to be result `place` of `inst`, for [`Kernel::set_results`].
    pub fn new_result(&mut self, inst: Inst, place: usize, ty: Type) -> Value {
        self.new_values(&[ty], |_| Def::Result(inst, place))[0]
    }

    fn new_values(&mut self, types: &[Type], def: impl Fn(usize) -> Def) -> Few<Value> {
        let data = types.iter().enumerate().map(|(i, ty)| ValueData { ty: ty.clone(), def: def(i), layout: None });
        data.map(|data| self.values.push(data)).collect()
    }

    /// Makes `results` the results of `inst`, whatever defined them before. Their uses stay as they are.
    pub fn set_results(&mut self, inst: Inst, results: Vec<Value>) {
        for (i, &value) in results.iter().enumerate() {
            self.values[value].def = Def::Result(inst, i);
        }
        self.insts[inst].results = results.into();
    }

    /// As [`Kernel::set_results`], for a region's parameters.
    pub fn set_params(&mut self, region: Region, params: Vec<Value>) {
        for (i, &value) in params.iter().enumerate() {
            self.values[value].def = Def::Param(region, i);
        }
        self.regions[region].params = params;
    }

    /// The instructions of a region and of all nested regions, in pre-order.
    pub fn walk(&self, region: Region) -> Vec<Inst> {
        let mut found = Vec::new();
        self.walk_into(region, &mut found);
        found
    }

    fn walk_into(&self, region: Region, found: &mut Vec<Inst>) {
        found.reserve(self.regions[region].insts.len());
        for &inst in &self.regions[region].insts {
            found.push(inst);
            for inner in self.insts[inst].op.regions() {
                self.walk_into(inner, found);
            }
        }
    }

    /// The operations of [`Kernel::walk`].
    pub fn ops(&self, region: Region) -> impl Iterator<Item = &Op> {
        self.walk(region).into_iter().map(|inst| &self.insts[inst].op)
    }

    /// A region and all inside it, outermost first.
    pub fn nested_regions(&self, region: Region) -> Vec<Region> {
        [region].into_iter().chain(self.ops(region).flat_map(Op::regions)).collect()
    }
}
