//! `bf16-contraction`: FP8 dots take their operands as `bf16`, which holds each exactly. Scales and sums stay.

use crate::canonicalize::legalize_dots::widen_dots;
use tilewright_ir::{Elem, Kernel, Op, Operand};

pub fn rewrite(kernel: &mut Kernel) {
    widen_dots(kernel, Elem::E4m3);
}

/// No matrix instruction takes FP8.
pub fn holds(kernel: &Kernel) -> bool {
    let elem = |operand: &Operand| match *operand {
        Operand::Registers(value) => kernel.ty(value).elem,
        Operand::Shared { slot, .. } => kernel.buffers[slot.buffer].elem,
    };
    !kernel.ops(kernel.body).filter_map(Op::matrix_operands).any(|[a, _]| elem(&a) == Elem::E4m3)
}
