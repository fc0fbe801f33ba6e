//! What a user's kernels do with each of their tensors, which decides what random data suits it.

use std::collections::BTreeSet;
use tilewright_ir::{BinaryOp, Elem, Facts, InstData, Kernel, Op, Value};
use tilewright_passes::{Dependents, simplified};

/// An index with no more values than this is a code, such as a 4-bit weight that is looked up in a table.
const MOST_CODES: i64 = 256;

/// Each field is a set of tensor names, except `counts`.
#[derive(Default)]
pub struct Roles {
    /// Tensors whose initial contents may matter, because they are loaded or added to.
    pub read: BTreeSet<String>,
    pub loaded: BTreeSet<String>,
    /// Their values decide an address, a loop's count or a branch, directly or through another tensor.
    pub steering: BTreeSet<String>,
    /// Their values decide where a kernel writes.
    pub scattering: BTreeSet<String>,
    /// Bytes that are E8M0 scales.
    pub exponents: BTreeSet<String>,
    /// `i32`s that are used as whole numbers, and not only cut into bit fields.
    numbers: BTreeSet<String>,
    /// The scalar arguments that determine a number of tiles or of loop steps.
    pub counts: BTreeSet<String>,
}

impl Roles {
    pub fn of(kernels: &[Kernel]) -> Roles {
        let kernels: Vec<_> = kernels.iter().cloned().map(simplified).collect();
        let mut roles = Roles::default();
        loop {
            let before = roles.steering.len();
            kernels.iter().for_each(|kernel| roles.read(kernel));
            if roles.steering.len() == before {
                return roles;
            }
        }
    }

    /// Whether an `i32` or `i64` tensor holds indices, lengths or the like, for which random values would mean nothing.
    pub fn holds_indices(&self, name: &str) -> bool {
        self.steering.contains(name) || self.numbers.contains(name)
    }

    fn read(&mut self, kernel: &Kernel) {
        let insts: Vec<_> = kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst]).collect();
        let facts = Facts::of(kernel);
        for (tensor, data) in kernel.tensors.iter() {
            let reads = || insts.iter().filter(|inst| inst.op.view().is_some_and(|view| view.tensor == tensor));
            let values: Vec<_> = reads().flat_map(|inst| inst.results.clone()).collect();
            let dependents = Dependents::of(kernel, values.iter().copied());
            let is_code = |value: Value| facts.get(value).max - facts.get(value).min < MOST_CODES;
            let steers = |inst: &&InstData| match &inst.op {
                Op::For { count: value, .. } | Op::If { condition: value, .. } | Op::BreakIf(value) => {
                    dependents.contain(*value)
                }
                Op::Tiles { counts, .. } => counts.iter().any(|&count| dependents.contain(count)),
                Op::Load(view) => view.operands().into_iter().any(|it| dependents.contain(it) && !is_code(it)),
                op @ (Op::Store(view, _) | Op::Atomic(view, _, _)) => {
                    let is_passed_on = self.steering.contains(&kernel.tensors[view.tensor].name);
                    let used = if is_passed_on { op.operands() } else { view.operands() };
                    used.into_iter().any(|it| dependents.contain(it))
                }
                _ => false,
            };
            let scales = |inst: &&InstData| matches!(inst.op, Op::Dequantize { scales, zeros: None, .. } if dependents.contain(scales));
            let scatters = |inst: &&InstData| matches!(inst.op, Op::Store(..)) && steers(inst);
            let (is_scattering, is_steering) = (insts.iter().any(scatters), insts.iter().any(steers));
            for (set, is_member) in [
                (&mut self.read, !values.is_empty()),
                (&mut self.loaded, reads().any(|inst| matches!(inst.op, Op::Load(_)))),
                (&mut self.steering, is_steering),
                (&mut self.scattering, is_scattering),
                (&mut self.exponents, insts.iter().any(scales)),
                (&mut self.numbers, !only_bit_fields(kernel, &insts, values)),
            ] {
                set.extend(is_member.then(|| data.name.clone()));
            }
        }
        for (arg, data) in kernel.args.iter().filter(|(_, data)| !data.is_dim && data.elem.is_index()) {
            let values = insts.iter().filter(|inst| inst.op == Op::Arg(arg)).map(|inst| inst.results[0]);
            let dependents = Dependents::of(kernel, values);
            let is_count = insts.iter().any(|inst| match &inst.op {
                Op::For { count, .. } => dependents.contain(*count),
                Op::Tiles { counts, .. } => counts.iter().any(|&count| dependents.contain(count)),
                _ => false,
            });
            self.counts.extend(is_count.then(|| data.name.clone()));
        }
    }
}

/// Whether every use of these words, however they are rearranged, takes their bits apart.
fn only_bit_fields(kernel: &Kernel, insts: &[&InstData], mut words: Vec<Value>) -> bool {
    insts.iter().all(|inst| match inst.op {
        _ if !inst.op.operands().iter().any(|operand| words.contains(operand)) => true,
        Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose { .. } => {
            words.push(inst.results[0]);
            true
        }
        Op::Binary(BinaryOp::And | BinaryOp::Xor | BinaryOp::Shl | BinaryOp::Shr, ..) | Op::Bitcast(_) => true,
        Op::Cast(_) => matches!(kernel.ty(inst.results[0]).elem, Elem::U8 | Elem::I8),
        _ => false,
    })
}
