//! Moves accumulators, and the operands that are in registers, to tensor memory.
//!
//! ```text
//! sums = for acc = 0 { mma a, b, acc }        store 0 to c; for { mma a, b to c adding }
//! out = mma_wait sums                    =>   mma_wait; out = load c
//! ```
//!
//! The pipeliner has treated these products as any that are asynchronous. A result stays in its columns for as long as its only use
//! is to be added to, waited for or carried by a loop. It is loaded at the first other use.

mod barriers;

use crate::Refusal;
use crate::canonicalize::dead_code::remove_dead_code;
use crate::context::Context;
use crate::edit::{Uses, define, rebuild, uses};
use crate::plan::KernelPlan;
use crate::plan::tensor_memory::{check, columns_of};
use crate::plan::tiling::Tiling;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use tilewright_ir::{
    Builder, Columns, Few, Inst, Kernel, MmaPlan, Op, Operand, Partition, Region, Role, TmemOp, TmemOperand, Value,
};

/// Every tile starts at a multiple of this.
const ALIGNMENT: u32 = 16;
/// The fewest columns that can be allocated.
const LEAST_COLUMNS: u32 = 32;

pub fn use_tensor_memory(
    kernel: &mut Kernel,
    cx: Context,
    plan: &KernelPlan,
    partition: &Partition,
) -> Result<(), Refusal> {
    let body = partition.body;
    if !plan.uses_tensor_memory() || !kernel.ops(body).any(|op| matches!(op, Op::Mma { .. })) {
        return Ok(());
    }
    let regions = kernel.nested_regions(body).into_iter();
    let homes =
        regions.flat_map(|region| kernel.regions[region].insts.iter().map(move |&inst| (inst, region))).collect();
    let (uses, held, taken, running) = (uses(kernel, body), FxHashMap::default(), Vec::new(), VecDeque::new());
    let mut mover = Mover { cx, uses, homes, held, taken, running, peak: LEAST_COLUMNS };
    mover.region(kernel, body, &[]);
    check(mover.peak, cx)?;
    let allocate = kernel.new_inst(Op::Tmem(TmemOp::Allocate(mover.peak.next_power_of_two())), &[], Default::default());
    kernel.regions[body].insts.insert(0, allocate);
    Builder::new(kernel, body).effect(Op::Tmem(TmemOp::Free));
    remove_dead_code(kernel, body, Op::has_effect);
    barriers::order_accesses(kernel, body);
    Ok(())
}

struct Mover<'a> {
    cx: Context<'a>,
    uses: Uses,
    homes: FxHashMap<Inst, Region>,
    /// The sums that are in tensor memory.
    held: FxHashMap<Value, (Columns, MmaPlan)>,
    taken: Vec<Columns>,
    /// The columns of the operands of each product that may be incomplete, the oldest first.
    running: VecDeque<Few<Columns>>,
    peak: u32,
}

impl Mover<'_> {
    /// The first columns that are free.
    fn take(&mut self, count: u32) -> Columns {
        let starts = [0].into_iter().chain(self.taken.iter().map(|it| it.end().next_multiple_of(ALIGNMENT)));
        let free =
            starts.map(|first| Columns { first, count }).filter(|own| !self.taken.iter().any(|it| it.overlaps(*own)));
        let columns = free.min_by_key(|it| it.first).expect("those past the last are free");
        self.taken.push(columns);
        self.peak = self.peak.max(columns.end());
        columns
    }

    fn give_back(&mut self, columns: Columns) {
        self.taken.retain(|&other| other != columns);
    }

    fn store(&mut self, b: &mut Builder, value: Value, role: Role, side: usize, plan: MmaPlan) -> Columns {
        let to = self.take(columns_of(&Tiling::of(self.cx.gpu, plan), role, side));
        b.effect(Op::Tmem(TmemOp::Store { value, to, role, plan }));
        to
    }

    /// If the only use of sums of `region` leaves them in their columns: what stands for them after it, and the plan of a product on the way.
    fn successor(&self, kernel: &Kernel, region: Region, sums: Value) -> Option<(Value, Option<MmaPlan>)> {
        let [Some(user)] = self.uses[sums][..] else { return None };
        let (data, place) = (&kernel.insts[user], |values: &[Value]| values.iter().position(|&it| it == sums));
        match data.op {
            _ if self.homes[&user] != region => None,
            Op::Mma { acc, plan, .. } if acc == sums => Some((data.results[0], Some(plan))),
            Op::MmaWait { ref values, .. } => Some((data.results[place(values)?], None)),
            Op::For { ref init, body, .. } => {
                Some((data.results[place(init)?], Some(self.carries(kernel, body, place(init)?)?)))
            }
            _ => None,
        }
    }

    /// The plan of the products that a loop adds to one of its values, if it does nothing else with that.
    fn carries(&self, kernel: &Kernel, body: Region, place: usize) -> Option<MmaPlan> {
        let (mut sums, mut plan) = (kernel.regions[body].params[place + 1], None);
        while let Some((next, own)) = self.successor(kernel, body, sums) {
            (sums, plan) = (next, plan.or(own));
        }
        plan.filter(|_| kernel.regions[body].yields[place] == sums && self.uses[sums].len() == 1)
    }

    /// Notes that complete sums are in some columns, and loads them unless they stay there. `kept` are the region's yields that do.
    fn settle(&mut self, b: &mut Builder, sums: Value, (from, plan): (Columns, MmaPlan), kept: &[Value]) {
        if kept.contains(&sums) || self.successor(b.kernel, b.region, sums).is_some() {
            self.held.insert(sums, (from, plan));
        } else {
            if !self.uses[sums].is_empty() {
                define(b, sums, Op::Tmem(TmemOp::Load { from, plan }));
            }
            self.give_back(from);
        }
    }

    fn region(&mut self, kernel: &mut Kernel, region: Region, kept: &[Value]) {
        rebuild(kernel, region, |b, inst| {
            let (op, results) = (b.kernel.insts[inst].op.clone(), b.kernel.insts[inst].results.clone());
            match op {
                Op::Mma { a, b: other, scales, acc, plan } => {
                    let sums = self.product(b, [a, other], scales, acc, plan);
                    self.held.insert(results[0], (sums, plan));
                }
                Op::MmaWait { pending, values } => {
                    b.effect(Op::MmaWait { pending, values: Vec::new() });
                    while self.running.len() > pending as usize {
                        self.running.pop_front().into_iter().flatten().for_each(|columns| self.give_back(columns));
                    }
                    for (value, result) in values.into_iter().zip(results) {
                        self.settle(b, result, self.held[&value], kept);
                    }
                }
                Op::For { .. } => self.carry(b, inst, kept),
                _ => {
                    op.regions().into_iter().for_each(|inner| self.region(b.kernel, inner, &[]));
                    b.append(inst);
                }
            }
        });
    }

    /// Starts a product, and gives the columns of its sums.
    fn product(
        &mut self,
        b: &mut Builder,
        operands: [Operand; 2],
        scales: Option<[Value; 2]>,
        acc: Value,
        plan: MmaPlan,
    ) -> Columns {
        let (tiling, adds) = (Tiling::of(self.cx.gpu, plan), !b.kernel.is_zero(acc));
        let sums = match self.held.get(&acc) {
            Some(&(columns, _)) => columns,
            None if adds => self.store(b, acc, Role::Sums, 0, plan),
            None => self.take(columns_of(&tiling, Role::Sums, 0)),
        };
        let operands = operands.map(|operand| match operand {
            Operand::Shared { slot, transposed } => TmemOperand::Shared { slot, transposed },
            Operand::Registers(rows) => TmemOperand::Held(self.store(b, rows, Role::Rows, 0, plan)),
        });
        let scales = scales
            .map(|both| [0, 1].map(|side| self.store(b, both[side], Role::Scales, tiling.operand_on(side), plan)));
        let held =
            operands.into_iter().filter_map(|it| if let TmemOperand::Held(rows) = it { Some(rows) } else { None });
        self.running.push_back(held.chain(scales.into_iter().flatten()).collect());
        b.effect(Op::Tmem(TmemOp::Mma { operands, scales, sums, adds, plan }));
        sums
    }

    /// Takes the sums that stay in their columns out of a loop's carried values.
    fn carry(&mut self, b: &mut Builder, inst: Inst, kept: &[Value]) {
        let Op::For { count, init, body } = b.kernel.insts[inst].op.clone() else { unreachable!("it is a loop") };
        let (data, results) = (b.kernel.regions[body].clone(), b.kernel.insts[inst].results.clone());
        let plans: Vec<_> = (0..init.len()).map(|place| self.carries(b.kernel, body, place)).collect();
        let mut staying = Vec::new();
        for (place, plan) in plans.iter().enumerate().filter_map(|(place, plan)| Some((place, (*plan)?))) {
            let known = self.held.get(&init[place]).map(|it| it.0);
            let columns = known.unwrap_or_else(|| self.store(b, init[place], Role::Sums, 0, plan));
            self.held.insert(data.params[place + 1], (columns, plan));
            staying.push((place, (columns, plan)));
        }
        self.region(b.kernel, body, &Vec::from_iter(staying.iter().map(|it| data.yields[it.0])));
        let others =
            |values: &[Value]| Vec::from_iter(values.iter().zip(&plans).filter(|it| it.1.is_none()).map(|it| *it.0));
        b.kernel.insts[inst].op = Op::For { count, init: others(&init), body };
        b.kernel.set_params(body, [&data.params[..1], &others(&data.params[1..])].concat());
        b.kernel.regions[body].yields = others(&data.yields);
        b.kernel.set_results(inst, others(&results));
        b.append(inst);
        staying.into_iter().for_each(|(place, held)| self.settle(b, results[place], held, kept));
    }
}
