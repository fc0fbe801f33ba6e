//! What depends on a set of values, through data or through control.

use rustc_hash::FxHashSet;
use tilewright_ir::{Inst, Kernel, Op, Region, Value};

pub struct Dependents {
    values: FxHashSet<Value>,
    /// Instructions for which it depends on the sources whether they run, or how often.
    controlled: FxHashSet<Inst>,
}

impl Dependents {
    pub fn of(kernel: &Kernel, sources: impl IntoIterator<Item = Value>) -> Dependents {
        Dependents::within(kernel, kernel.body, sources)
    }

    pub fn within(kernel: &Kernel, region: Region, sources: impl IntoIterator<Item = Value>) -> Dependents {
        let mut found = Dependents { values: sources.into_iter().collect(), controlled: FxHashSet::default() };
        loop {
            let before = found.values.len();
            found.spread(kernel, region, false);
            if found.values.len() == before {
                return found;
            }
        }
    }

    /// Whether an instruction's operands, or the conditions under which it runs, depend on the sources.
    pub fn reach(&self, kernel: &Kernel, inst: Inst) -> bool {
        self.control(inst) || kernel.insts[inst].op.operands().iter().any(|value| self.values.contains(value))
    }

    pub fn contain(&self, value: Value) -> bool {
        self.values.contains(&value)
    }

    pub fn control(&self, inst: Inst) -> bool {
        self.controlled.contains(&inst)
    }

    fn spread(&mut self, kernel: &Kernel, region: Region, controlled: bool) {
        for &inst in &kernel.regions[region].insts {
            if controlled {
                self.controlled.insert(inst);
            }
            let data = &kernel.insts[inst];
            match &data.op {
                Op::Partitions(partitions) => {
                    partitions.iter().for_each(|partition| self.spread(kernel, partition.body, controlled))
                }
                Op::For { count, init, body } => {
                    let steered = [*count].iter().chain(&kernel.break_of(*body)).any(|it| self.values.contains(it));
                    self.spread(kernel, *body, controlled || steered);
                    let body = &kernel.regions[*body];
                    for (i, &result) in data.results.iter().enumerate() {
                        if steered || self.values.contains(&init[i]) || self.values.contains(&body.yields[i]) {
                            self.values.extend([result, body.params[i + 1]]);
                        }
                    }
                }
                Op::If { condition, then, otherwise } => {
                    let steered = self.values.contains(condition);
                    for branch in [*then, *otherwise] {
                        self.spread(kernel, branch, controlled || steered);
                        for (&result, yielded) in data.results.iter().zip(&kernel.regions[branch].yields) {
                            if steered || self.values.contains(yielded) {
                                self.values.insert(result);
                            }
                        }
                    }
                }
                Op::Tiles { counts, body } => {
                    let steered = counts.iter().any(|count| self.values.contains(count));
                    self.spread(kernel, *body, controlled || steered);
                }
                op if op.operands().iter().any(|value| self.values.contains(value)) => {
                    self.values.extend(&data.results)
                }
                _ => {}
            }
        }
    }
}
