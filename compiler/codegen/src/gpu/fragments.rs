//! `Mma` and `ScaledMma` by warp-level instructions on register fragments (`mma.sync`, MFMA and WMMA).
//!
//! An operand in shared memory is read as its instructions need it, one K step at a time. A quantised operand is
//! decoded the same way, so the decoded tile is never in registers all at once.

use super::Isa;
use super::partition::{PartitionEmitter, Registers};
use super::threads::register_sources;
use crate::mlir::{Type, Value};
use std::collections::HashMap;
use std::ops::Range;
use tilewright_ir::{self as ir, Digit, Layout, Op, Operand, Owner, Slot};
use tilewright_passes::Numbers;
use tilewright_passes::geometry::Tiling;

/// A word of an operand: which of the thread's rows it is in, and which of that row's words it is.
pub type WordPlace = [u32; 2];

/// An operand that is in shared memory, with the layout in which it is wanted.
pub struct Source {
    pub slot: Slot,
    pub transposed: bool,
    pub layout: Layout,
    /// A thread's rows in one instruction.
    pub rows: u32,
}

/// What a thread gives one instruction of one operand.
pub struct Fragment {
    /// The first word of each of its rows, then the second, and so on.
    pub words: Registers,
    /// The E8M0 scale of those, for an instruction that takes one.
    pub scale: Option<Value>,
}

/// Where the words of an operand come from.
enum Supply {
    Held,
    Shared(Source),
    /// The result of a `Dequantize`.
    Coded(ir::Value),
}

struct Side {
    supply: Supply,
    /// The words that have been loaded or decoded so far.
    words: HashMap<WordPlace, Value>,
    scales: Registers,
    /// A thread's rows per instruction, the number of instructions along the rows, and the words per row.
    rows: u32,
    tiles: u32,
    row_words: u32,
}

fn registers_among(digits: &[Digit]) -> u32 {
    digits.iter().filter(|digit| digit.owner == Owner::Register).map(|digit| digit.size).product()
}

impl<I: Isa> PartitionEmitter<'_, I> {
    /// A tile's registers in the order of the instruction's rows and columns.
    pub fn as_instruction(&self, value: ir::Value, tiling: &Tiling) -> Registers {
        let (layout, registers) = (self.layout(value), self.registers(value));
        if tiling.swap { transpose(&registers, &layout) } else { registers }
    }

    fn side(&self, operand: &Operand, layout: Layout, tiling: &Tiling, own_rows: &[Digit]) -> Side {
        let (shape, rows) = (layout.register_shape(), registers_among(own_rows));
        let (tiles, row_words) = (shape[0] / rows, shape[1] * tiling.mma.operand.bits() / 32);
        let words_of = |tile| self.b.words(&self.registers(tile), Type::I32);
        let (supply, held, scales) = match *operand {
            Operand::Shared { slot, transposed } => {
                (Supply::Shared(Source { slot, transposed, layout, rows }), vec![], vec![])
            }
            Operand::Registers(tile) => match self.kernel.op_of(tile) {
                Some(&Op::Dequantize { codes, scales, .. }) if tiling.mma.operand == Numbers::Mxfp4 => {
                    (Supply::Held, words_of(codes), self.registers(scales))
                }
                Some(Op::Dequantize { .. }) => (Supply::Coded(tile), vec![], vec![]),
                _ => (Supply::Held, self.b.words(&self.zero_padded(tile), Type::I32), vec![]),
            },
        };
        let words = (0..).zip(held).map(|(i, word)| ([i / row_words, i % row_words], word)).collect();
        Side { supply, words, scales, rows, tiles, row_words }
    }

    /// An operand's registers, with zeros in those that lie past its K.
    fn zero_padded(&self, tile: ir::Value) -> Registers {
        let ty = self.kernel.ty(tile);
        let (zero, inside) = (self.b.zero(self.math.ty(ty.elem)), self.inside_axis(&self.layout(tile), 1, ty.shape[1]));
        let masked =
            |(value, inside): (Value, Option<Value>)| inside.map_or(value, |it| self.b.select(it, value, zero));
        self.registers(tile).into_iter().zip(inside).map(masked).collect()
    }

    /// Loads or decodes one word of an operand, with any others that come with it.
    fn supplied(&self, side: &Side, [row, word]: WordPlace) -> Vec<(WordPlace, Value)> {
        match side.supply {
            Supply::Held => Vec::new(),
            Supply::Shared(ref source) => I::read_operand(self, source, [row, word]),
            Supply::Coded(tile) => {
                let count = 1 << (side.row_words | 4).trailing_zeros();
                let (first, all) = (word / count * count, side.tiles * side.rows * side.row_words);
                let start = row * side.row_words + first;
                let numbers = self.decode_share(tile, start..start + count, all);
                (first..).map(|word| [row, word]).zip(self.b.words(&numbers, Type::I32)).collect()
            }
        }
    }

    /// Splits a thread's part of a `Dequantize` into `all` equal shares, and decodes the range `shares` of them.
    fn decode_share(&self, result: ir::Value, shares: Range<u32>, all: u32) -> Registers {
        let Some(&Op::Dequantize { codes, scales, zeros }) = self.kernel.op_of(result) else {
            unreachable!("nothing else is decoded")
        };
        let share = |tile| {
            let (registers, all) = (self.registers(tile), all as usize);
            let [start, end] = [shares.start, shares.end].map(|share| share as usize * registers.len());
            registers[start / all..end.div_ceil(all)].to_vec()
        };
        match zeros {
            Some(zeros) => I::dequantize_int4(self, [codes, scales], &[codes, scales, zeros].map(share)),
            None => I::dequantize(self, [codes, scales], &share(codes), &share(scales)),
        }
    }

    /// A `Dequantize`. If only warp-level matrix instructions use the result, they decode it on demand and this returns
    /// poison.
    pub(super) fn decoded(&self, result: ir::Value) -> Registers {
        if self.needed_whole.contains(&result) || self.gpu.mma[0].is_async() {
            self.decode_share(result, 0..1, 1)
        } else {
            vec![self.b.poison(self.math.ty(self.kernel.ty(result).elem)); self.layout(result).registers() as usize]
        }
    }

    /// `count` words of each row of one instruction, for one step.
    fn fragment(&self, side: &mut Side, tile: u32, step: u32, count: u32) -> Fragment {
        let (rows, row_words) = (tile * side.rows..(tile + 1) * side.rows, side.row_words);
        let places = (step * count..(step + 1) * count).flat_map(|word| rows.clone().map(move |row| [row, word]));
        let word = |place: WordPlace| {
            if place[1] < row_words && !side.words.contains_key(&place) {
                side.words.extend(self.supplied(side, place));
            }
            side.words.get(&place).copied().unwrap_or_else(|| self.int(0))
        };
        let words = places.map(word).collect();
        Fragment { words, scale: side.scales.get((tile * row_words / count + step) as usize).copied() }
    }

    pub fn warp_mma(
        &self,
        operands: [&Operand; 2],
        scale: Option<ir::Value>,
        acc: ir::Value,
        plan: ir::MmaPlan,
    ) -> Registers {
        let tiling = Tiling::of(self.gpu, plan);
        let (mma, operands) = (tiling.mma, if tiling.swap { [operands[1], operands[0]] } else { operands });
        let fragments = mma.fragments.expect("only such an instruction is left to this");
        let is_like_sums = |side: usize| matches!(*operands[side], Operand::Registers(tile) if self.layout(tile) != tiling.operand(side, false));
        let like_sums = is_like_sums(0) || is_like_sums(1);
        let [mut down, mut across] = [0, 1]
            .map(|side| self.side(operands[side], tiling.operand(side, like_sums), &tiling, fragments.rows[side]));

        let [rows, columns] = mma.accumulator.map(registers_among);
        let (per_row, steps) = (across.tiles * columns, down.row_words.div_ceil(fragments.words));
        let places = |[i, j]: [u32; 2]| {
            (0..rows * columns).map(move |r| ((i * rows + r / columns) * per_row + j * columns + r % columns) as usize)
        };
        let mut sums = self.as_instruction(acc, &tiling);
        let scales = scale.map(|scale| self.as_instruction(scale, &tiling));
        let mut products = if scales.is_some() { vec![self.b.floats(1, 0.0); sums.len()] } else { sums.clone() };
        // Scaled products need their own registers until they are scaled. So they are computed one strip of rows at a
        // time, if keeping the other operand live takes fewer registers than that.
        let kept = across.tiles * across.rows * across.row_words;
        let strip = if scales.is_some() && (kept as usize) < sums.len() { 1 } else { down.tiles };
        for strip in (0..down.tiles).step_by(strip as usize).map(|first| first..first + strip) {
            for step in 0..steps {
                let columns: Vec<_> =
                    (0..across.tiles).map(|j| self.fragment(&mut across, j, step, fragments.words)).collect();
                let rows: Vec<_> =
                    strip.clone().map(|i| (i, self.fragment(&mut down, i, step, fragments.words))).collect();
                for ((i, row), (j, column)) in rows.iter().flat_map(|row| (0..).zip(&columns).map(move |it| (row, it)))
                {
                    let before: Registers = places([*i, j]).map(|place| products[place]).collect();
                    let after = I::multiply(self, mma.operand, [row, column], &before);
                    places([*i, j]).zip(after).for_each(|(place, sum)| products[place] = sum);
                }
            }
            let own = strip.flat_map(|i| (0..across.tiles).map(move |j| [i, j])).flat_map(places);
            I::keep_converged(self, &own.clone().map(|place| products[place]).collect::<Registers>());
            for place in own {
                let scaled = |scales: &Registers| self.math.fma(products[place], scales[place], sums[place]);
                sums[place] = scales.as_ref().map_or(products[place], scaled);
            }
        }
        as_tile(sums, &tiling)
    }
}

/// Undoes [`PartitionEmitter::as_instruction`].
pub fn as_tile(registers: Registers, tiling: &Tiling) -> Registers {
    if tiling.swap { transpose(&registers, &tiling.mma.layout(tiling.shape, tiling.groups)) } else { registers }
}

/// The registers of the transpose of a tile that has `layout`.
fn transpose(registers: &[Value], layout: &Layout) -> Registers {
    register_sources(&layout.transposed(&[1, 0]), &[1, 0], &layout.register_shape()).map(|i| registers[i]).collect()
}
