//! A matrix instruction that is in flight.

use super::compute::decode;
use super::dot::{Rows, dot};
use super::pipelines::Shared;
use super::thread::{Data, Promise};
use crate::fault::Checked;
use crate::{Buffer, Columns, Elem, Kernel, MmaPlan, Strip, Type};
use std::rc::Rc;

/// Where an `Mma` will find an operand.
pub(super) enum Source {
    Registers(Data, Type),
    Shared { buffer: Buffer, turn: u64, transposed: bool },
}

/// What a matrix instruction adds its products to.
pub(super) enum Sums {
    Whole(Data),
    /// Zeros, in one strip.
    Strip(Strip, MmaPlan),
}

/// An `Mma` that its partition has not yet seen complete.
pub(super) struct Product {
    pub operands: [Source; 2],
    pub sums: Sums,
    pub result: Rc<Promise>,
    /// The buffers that it may read at any time, each with its turn.
    pub reads: Vec<(Buffer, u64)>,
    /// The columns of tensor memory that it uses, those of its sums first.
    pub columns: Vec<Columns>,
}

impl Source {
    pub fn slot(&self) -> Option<(Buffer, u64)> {
        if let Source::Shared { buffer, turn, .. } = *self { Some((buffer, turn)) } else { None }
    }
}

impl Product {
    pub fn new(operands: [Source; 2], sums: Sums, number: u64) -> Product {
        let (reads, result) =
            (operands.iter().filter_map(Source::slot).collect(), Promise { number, ..Promise::default() });
        Product { operands, sums, result: Rc::new(result), reads, columns: Vec::new() }
    }

    pub fn compute(&self, kernel: &Kernel, shared: &mut Shared) -> Vec<u32> {
        let [a, b] = self.operands.each_ref().map(|source| match *source {
            Source::Registers(ref data, ref ty) => Rows::of_instruction(data.bits(), ty.elem, &ty.shape, false),
            Source::Shared { buffer, turn, transposed } => {
                let data = &kernel.buffers[buffer];
                Rows::of_instruction(shared.contents(buffer, turn), data.elem, &[data.rows, data.columns], transposed)
            }
        });
        match self.sums {
            Sums::Whole(ref acc) => dot(&a, &b, acc.bits()),
            Sums::Strip(strip, plan) => {
                let [down, across] = if plan.swap { [b, a] } else { [a, b] };
                let band = if down.len() == plan.band_rows() as usize { 0 } else { strip.band };
                let (down, across) = (down.select(plan.rows_of(band)), across.select(plan.columns_of(strip)));
                dot(&down, &across, &vec![0; down.len() * across.len()])
            }
        }
    }
}

/// The numbers that a block-scaled instruction takes codes for.
pub(super) fn scaled(codes: (&[u32], &Type), (scales, scale_type): (&[u32], &Type)) -> Checked<(Vec<u32>, Type)> {
    let (ty, mask) = (Type::dequantized(codes.1, scale_type)?, if scale_type.elem == Elem::E4m3 { 0x7f } else { 0xff });
    let scales: Vec<_> = scales.iter().map(|scale| scale & mask).collect();
    Ok((decode((codes.0, codes.1.elem), (&scales, scale_type.elem), &ty), ty))
}
