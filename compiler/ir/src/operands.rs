//! An instruction's operands. The passes query them more often than anything else, so this avoids allocating.

use crate::{AtomicOp, Few, Index, Op, Operand, Slot, TmemOp, TmemOperand, Value, View};

/// Defines the operand lists of a view and of an instruction, for shared or for mutable references.
macro_rules! listings {
    ($of_view:ident, $of_op:ident, $iter:ident $(, $mut:tt)?) => {
        fn $of_view(View { index, only_if, .. }: &$($mut)? View) -> Few<&$($mut)? Value> {
            let mut found = Few::new();
            for index in index {
                match index {
                    Index::At(value) | Index::Gather(value) | Index::Span { start: value, end: None, .. } => found.push(value),
                    Index::Span { start, end: Some(end), .. } => found.extend([start, end]),
                }
            }
            found.extend(only_if);
            found
        }

        #[inline]
        fn $of_op(op: &$($mut)? Op) -> Few<&$($mut)? Value> {
            fn held(operand: &$($mut)? Operand) -> Option<&$($mut)? Value> {
                match operand {
                    Operand::Registers(value) => Some(value),
                    Operand::Shared { slot: Slot { slot, .. }, .. } => slot.$iter().next(),
                }
            }
            let mut found = Few::new();
            match op {
                Op::Const(_) | Op::Arg(_) | Op::Iota | Op::BlockId | Op::BlockCount | Op::Partitions(_) | Op::Barrier => {}
                Op::Acquire(_) | Op::Commit(_) | Op::Wait(_) | Op::Release(_) | Op::PipelineBarrier { .. } => {}
                Op::AwaitPrevious | Op::LaunchDependents | Op::Peek(_) | Op::TakeTurn | Op::PassTurn => {}
                Op::Stagger | Op::Unstagger | Op::Interleave | Op::AreSettled(_) | Op::AwaitWriters(_) => {}
                Op::Reserve(_) | Op::StopsReserving { .. } | Op::WasReserved(_) => {}
                Op::Unary(_, value) | Op::Cast(value) | Op::Bitcast(value) | Op::Reshape(value) => found.push(value),
                Op::Broadcast { value, .. } | Op::Transpose { value, .. } | Op::Convert(value) => found.push(value),
                Op::Reduce { value, .. } | Op::Scan { value, .. } | Op::Halve(value) => found.push(value),
                Op::SharedStore { value, to } => found.extend([value].into_iter().chain(to.slot.$iter())),
                Op::If { condition, .. } | Op::CheckCount(condition) | Op::BreakIf(condition) => found.push(condition),
                Op::Binary(_, a, b) | Op::Compare(_, a, b) => found.extend([a, b]),
                Op::Dequantize { codes, scales, zeros } => found.extend([codes, scales].into_iter().chain(zeros.$iter())),
                Op::Fma(a, b, c) | Op::Select(a, b, c) | Op::Dot { a, b, acc: c } => found.extend([a, b, c]),
                Op::Claim { first, stride, count, .. } => found.extend([first, stride, count]),
                Op::Load(view) | Op::Prefetch { from: view, .. } => found = $of_view(view),
                Op::Atomic(view, value, AtomicOp::CompareSwap(second) | AtomicOp::Wait(second)) => {
                    found = $of_view(view);
                    found.extend([value, second]);
                }
                Op::Store(view, value) | Op::Atomic(view, value, _) | Op::TmaStore { to: view, value, .. } => {
                    found = $of_view(view);
                    found.push(value);
                }
                Op::Copy { from, to, .. } => {
                    found = $of_view(from);
                    found.extend(to.slot.$iter());
                }
                Op::Mma { a, b, scales, acc, .. } => {
                    found.extend([held(a), held(b)].into_iter().flatten().chain(scales.$iter().flatten()).chain([acc]))
                }
                Op::Tmem(TmemOp::Allocate(_) | TmemOp::Free | TmemOp::Load { .. }) => {}
                Op::Tmem(TmemOp::Store { value, .. }) => found.push(value),
                Op::Tmem(TmemOp::Mma { operands, .. }) => {
                    for operand in operands {
                        if let TmemOperand::Shared { slot, .. } = operand {
                            found.extend(slot.slot.$iter());
                        }
                    }
                }
                Op::ScaledMma { a, b, scale, acc, .. } => {
                    found.extend([held(a), held(b), Some(scale), Some(acc)].into_iter().flatten())
                }
                Op::StripMma { a, b, .. } => found.extend([held(a), held(b)].into_iter().flatten()),
                Op::AddStrip { products, scale, acc, .. } => found.extend([products, scale, acc]),
                Op::BlockScaledMma { codes, scales, acc, .. } => found.extend(codes.$iter().chain(scales).chain([acc])),
                Op::SharedLoad(slot) | Op::LoadBand { from: slot, .. } | Op::LoadOperand { from: slot, .. } => {
                    found.extend(slot.slot.$iter())
                }
                Op::WorkspaceSum { values, slot, part, .. } => found.extend(values.$iter().chain([slot, part])),
                Op::For { count, init, .. } => found.extend([count].into_iter().chain(init)),
                Op::Tiles { counts: values, .. } | Op::MmaWait { values, .. } | Op::ClusterSum(values) => found.extend(values),
            }
            found
        }
    };
}

listings!(of_view, of_op, iter);
listings!(of_view_mut, of_op_mut, iter_mut, mut);

impl View {
    /// The values that the indices use, and the condition.
    pub fn operands(&self) -> Few<Value> {
        of_view(self).into_iter().copied().collect()
    }
}

impl Op {
    /// Every value that the instruction itself uses; not those that its regions use.
    pub fn operands(&self) -> Few<Value> {
        of_op(self).into_iter().copied().collect()
    }

    /// The same, in the same order.
    pub fn operands_mut(&mut self) -> Few<&mut Value> {
        of_op_mut(self)
    }
}
