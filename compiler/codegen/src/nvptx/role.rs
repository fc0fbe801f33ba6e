//! The walk over one role's instructions, and those that need no other thread: control flow and arithmetic.

use super::Block;
use super::ptx::Guard;
use super::rings::Cursors;
use super::scaled::Strips;
use super::threads::register_sources;
use crate::mlir::Value;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use tilewright_ir::{self as ir, BinaryOp, Elem, InstData, Kernel, Layout, Op, Region, Role, UnaryOp};
use tilewright_passes::decisions::reshapes_in_place;

/// One thread's part of a tile.
pub type Registers = Vec<Value>;

pub struct RoleEmitter<'a> {
    pub block: &'a Block<'a>,
    pub kernel: &'a Kernel,
    pub role: &'a Role,
    number: usize,
    /// Counted from the role's first.
    pub warp: Value,
    pub cursors: Vec<Cursors>,
    /// A stack slot that counts the role's `ClusterSum`s.
    pub sums_done: Value,
    /// Whether the kernel before this one may still be running.
    pub early: Cell<bool>,
    /// Stores of copies by threads that wait for their ring's commit: guard, values and address.
    pub held_back: RefCell<Vec<(Guard, Registers, Value)>>,
    pub strips: RefCell<Strips>,
    values: RefCell<HashMap<ir::Value, Registers>>,
}

impl<'a> std::ops::Deref for RoleEmitter<'a> {
    type Target = Block<'a>;

    fn deref(&self) -> &Block<'a> {
        self.block
    }
}

impl RoleEmitter<'_> {
    pub fn run(block: &Block, number: usize) {
        let (kernel, role) = (&block.scheduled.kernel, &block.scheduled.roles[number]);
        let warp = block.b.add_const(block.warp, -i64::from(role.first_warp));
        let cursors = kernel.rings.keys().map(|_| Cursors::new(block.b)).collect();
        let sums_done = block.b.alloca(4, 4);
        block.b.store(block.int(0), sums_done, 4);
        let emitter = RoleEmitter {
            block,
            kernel,
            role,
            number,
            warp,
            cursors,
            sums_done,
            early: true.into(),
            held_back: RefCell::default(),
            strips: RefCell::default(),
            values: RefCell::default(),
        };
        emitter.region(role.body);
        emitter.finish_rings();
        emitter.finish_cluster_sums();
        emitter.finish_bulk_stores();
    }

    pub fn registers(&self, value: ir::Value) -> Registers {
        self.values.borrow()[&value].clone()
    }

    pub fn scalar(&self, value: ir::Value) -> Value {
        self.values.borrow()[&value][0]
    }

    /// A scalar's layout has no axes: one register, the same in every thread.
    pub fn layout(&self, value: ir::Value) -> Layout {
        self.kernel.layout(value).cloned().unwrap_or_else(|| Layout::new(vec![]))
    }

    /// The start of the role's own scratch memory, moved on by `offset` bytes.
    pub fn scratch(&self, offset: Value) -> Value {
        self.shared_at(self.b.add_const(offset, self.scheduled.shared.scratch[self.number].into()))
    }

    /// A barrier for this role alone: the block's own would wait for warps that never come.
    pub fn barrier(&self) {
        match self.role.warps {
            1 => self.ptx.sync_warp(),
            warps => self.ptx.run(&format!("bar.sync {}, {};", self.number + 1, warps * self.cx.gpu.lanes), &[]),
        }
    }

    fn all_registers(&self, values: &[ir::Value]) -> Registers {
        values.iter().flat_map(|&value| self.registers(value)).collect()
    }

    /// Deals `registers` out to `values`.
    pub fn bind(&self, values: &[ir::Value], mut registers: &[Value]) {
        for &value in values {
            let own;
            (own, registers) = registers.split_at(self.layout(value).registers() as usize);
            self.values.borrow_mut().insert(value, own.to_vec());
        }
    }

    /// Gives the registers of what the region yields.
    fn region(&self, region: Region) -> Registers {
        for &inst in &self.kernel.regions[region].insts {
            let inst = &self.kernel.insts[inst];
            self.settle_strips(Some(inst));
            let registers = if inst.results.is_empty() && inst.op.regions().is_empty() {
                self.effect(&inst.op);
                vec![]
            } else {
                self.results(inst)
            };
            self.bind(&inst.results, &registers);
        }
        self.settle_strips(None);
        self.all_registers(&self.kernel.regions[region].yields)
    }

    fn effect(&self, op: &Op) {
        match op {
            Op::Store(view, value) => self.store(view, *value),
            Op::BulkStore { to, value, staging } => self.bulk_store(op, to, *value, *staging),
            Op::AwaitPrevious => {
                self.early.set(false);
                self.ptx.run("griddepcontrol.wait;", &[]);
                // No sooner: what the kernel after this one reads early is then at most one launch old.
                self.ptx.run("griddepcontrol.launch_dependents;", &[]);
            }
            Op::Prefetch { from, buffer, multicast } => self.prefetch(op, from, *buffer, *multicast),
            Op::Barrier => self.barrier(),
            Op::Stash { value, to } => self.stash(*value, to.buffer),
            Op::Copy { from, to, engine } => self.copy(op, from, *to, *engine),
            Op::Commit(ring) => self.commit(*ring),
            Op::Release(ring) => self.release(*ring),
            Op::MmaWait { pending, .. } => drop(self.mma_wait(*pending, &[])),
            _ => unreachable!("{op:?} cannot be in a role"),
        }
    }

    fn results(&self, inst: &InstData) -> Registers {
        let (b, results) = (self.b, &inst.results);
        match &inst.op {
            Op::Const(scalar) => vec![self.math.constant(*scalar, 1)],
            Op::Arg(arg) => vec![self.arg(*arg)],
            Op::BlockId => vec![self.ptx.special("ctaid.x")],
            Op::BlockCount => vec![self.ptx.special("nctaid.x")],
            Op::Iota => self.coordinates(&self.layout(results[0]), 0),
            Op::Broadcast { value, axes } | Op::Transpose { value, axes } => {
                let (source, from) = (self.registers(*value), self.layout(*value));
                register_sources(&self.layout(results[0]), axes, &from.register_shape()).map(|i| source[i]).collect()
            }
            Op::Reshape(value) if reshapes_in_place(self.kernel, *value, results[0]) => self.registers(*value),
            Op::Convert(value) | Op::Reshape(value) => self.exchange(&self.registers(*value), *value, results[0]),
            Op::Reduce { op, value, axis } => self.reduce(*op, *value, *axis),
            Op::Scan { value, axis } => self.scan(*value, *axis),
            Op::Load(view) => self.load(view, results[0]),
            Op::AtomicAdd(view, value) => self.atomic_add(view, *value),
            Op::Dequantize { codes, scales } => self.dequantize(*codes, *scales, results[0]),
            Op::Fetch(slot) => self.fetch(*slot, results[0]),
            Op::ScaledMma { a, b, scale, acc } => self.scaled_mma([a, b], *scale, *acc, results[0]),
            Op::ClusterSum(values) => self.cluster_sum(&inst.op, &self.all_registers(values)),
            Op::Acquire(ring) => vec![self.acquire(*ring)],
            Op::Wait(ring) => vec![self.wait(*ring)],
            Op::Mma { a, b, acc } => self.mma(a, b, *acc),
            Op::MmaWait { pending, values } => self.mma_wait(*pending, &self.all_registers(values)),
            Op::For { count, init, body } => {
                b.for_loop(b.i32(0), self.scalar(*count), b.i32(1), &self.all_registers(init), |index, carried| {
                    self.bind(&self.kernel.regions[*body].params, &[&[index], carried].concat());
                    self.region(*body)
                })
            }
            Op::Claim { first, stride, count, body } => {
                self.claim([first, stride, count].map(|&value| self.scalar(value)), |number| {
                    self.bind(&self.kernel.regions[*body].params, &[number]);
                    self.region(*body);
                });
                vec![]
            }
            Op::If { condition, then, otherwise } => {
                let ty = |&result| self.math.ty(self.kernel.ty(result).elem);
                let types =
                    results.iter().flat_map(|result| vec![ty(result); self.layout(*result).registers() as usize]);
                let types: Vec<_> = types.collect();
                b.if_else(self.scalar(*condition), &types, || self.region(*then), || self.region(*otherwise))
            }
            Op::Cast(value) if let Some(narrow) = self.narrow_in_pairs(*value, results[0]) => narrow,
            op => self.elementwise(op, self.kernel.ty(results[0]).elem),
        }
    }

    fn elementwise(&self, op: &Op, to: Elem) -> Registers {
        let from = self.kernel.ty(op.operands()[0]).elem;
        let mut operands: Vec<Registers> = op.operands().into_iter().map(|value| self.registers(value)).collect();
        let approximation = match op {
            Op::Unary(UnaryOp::Exp2, _) => Some("ex2.approx.ftz"),
            Op::Unary(UnaryOp::Log2, _) => Some("lg2.approx.ftz"),
            Op::Unary(UnaryOp::Sqrt, _) => Some("sqrt.approx.ftz"),
            Op::Unary(UnaryOp::Rsqrt, _) => Some("rsqrt.approx.ftz"),
            Op::Binary(BinaryOp::Div, one, _) if self.kernel.constant(*one) == Some(1f32.into()) => {
                operands.remove(0);
                Some("rcp.approx.ftz")
            }
            Op::Binary(BinaryOp::Div, ..) if to == Elem::F32 => Some("div.full"),
            _ => None,
        };
        // Registers that a broadcast made alike are computed once.
        let mut done = HashMap::new();
        let each = |i: usize| {
            *done.entry(operands.iter().map(|all| all[i]).collect()).or_insert_with_key(|own: &Registers| {
                approximation.map_or_else(|| self.math.apply(op, own, from, to), |name| self.ptx.approximate(name, own))
            })
        };
        (0..operands[0].len()).map(each).collect()
    }
}
