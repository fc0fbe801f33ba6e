//! `Mma`, `ScaledMma` and `BlockScaledMma` by warp-level instructions on register fragments (`mma.sync`, MFMA and WMMA).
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
    /// A word with its E8M0 scales, for an instruction that takes them.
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
    /// One for each instruction, if they take scales.
    scales: Registers,
    /// A thread's rows per instruction, the number of instructions along the rows, and the words per row and per instruction.
    rows: u32,
    tiles: u32,
    row_words: u32,
    step_words: u32,
}

impl Side {
    /// `layout` is that of an operand on one side of an instruction, whose elements have so many `bits`.
    fn new(supply: Supply, held: Registers, (layout, bits): (&Layout, u32), tiling: &Tiling, side: usize) -> Side {
        let fragments = tiling.mma.fragments.expect("only such an instruction is left to this");
        let (shape, rows) = (layout.register_shape(), registers_among(fragments.rows[side]));
        let (tiles, row_words) = (shape[0] / rows, shape[1] * bits / 32);
        let words = (0..).zip(held).map(|(i, word)| ([i / row_words, i % row_words], word)).collect();
        Side { supply, words, scales: Vec::new(), rows, tiles, row_words, step_words: fragments.words }
    }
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

    fn side(&self, operand: &Operand, tiling: &Tiling, side: usize, like_sums: bool) -> Side {
        let layout = tiling.operand(side, like_sums);
        let (supply, held) = match *operand {
            Operand::Shared { slot, transposed } => {
                let rows = tiling.mma.fragments.map_or(1, |fragments| registers_among(fragments.rows[side]));
                (Supply::Shared(Source { slot, transposed, layout: layout.clone(), rows }), vec![])
            }
            Operand::Registers(tile) if matches!(self.kernel.op_of(tile), Some(Op::Dequantize { .. })) => {
                (Supply::Coded(tile), vec![])
            }
            Operand::Registers(tile) => (Supply::Held, self.b.words(&self.zero_padded(tile), Type::I32)),
        };
        Side::new(supply, held, (&layout, tiling.mma.operand.bits()), tiling, side)
    }

    pub(super) fn load_operand(
        &self,
        (slot, transposed): (Slot, bool),
        side: usize,
        [part, parts]: [u32; 2],
        plan: ir::MmaPlan,
    ) -> Registers {
        let mut side = self.side(&Operand::Shared { slot, transposed }, &Tiling::of(self.gpu, plan), side, false);
        let (count, element) = (side.row_words / parts, self.math.ty(self.kernel.buffers[slot.buffer].elem));
        let places =
            (0..side.tiles * side.rows).flat_map(|row| (part * count..(part + 1) * count).map(move |word| [row, word]));
        places.flat_map(|place| self.b.elements(self.word(&mut side, place), element)).collect()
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
        if self.needed_whole.contains(&result) || self.gpu.has_async_mma() {
            self.decode_share(result, 0..1, 1)
        } else {
            vec![self.b.poison(self.math.ty(self.kernel.ty(result).elem)); self.layout(result).registers() as usize]
        }
    }

    /// Past the end of a row it is zero.
    fn word(&self, side: &mut Side, place: WordPlace) -> Value {
        if place[1] < side.row_words && !side.words.contains_key(&place) {
            side.words.extend(self.supplied(side, place));
        }
        side.words.get(&place).copied().unwrap_or_else(|| self.int(0))
    }

    /// The words of each row of one instruction, for one step.
    fn fragment(&self, side: &mut Side, tile: u32, step: u32) -> Fragment {
        let (rows, count) = (tile * side.rows..(tile + 1) * side.rows, side.step_words);
        let places = (step * count..(step + 1) * count).flat_map(|word| rows.clone().map(move |row| [row, word]));
        let words = places.map(|place| self.word(side, place)).collect();
        Fragment { words, scale: side.scales.get((tile * side.row_words / count + step) as usize).copied() }
    }

    pub fn warp_mma(
        &self,
        operands: [&Operand; 2],
        scale: Option<ir::Value>,
        acc: ir::Value,
        plan: ir::MmaPlan,
    ) -> Registers {
        let tiling = Tiling::of(self.gpu, plan);
        let operands = [0, 1].map(|side| operands[tiling.operand_on(side)]);
        let is_like_sums = |side: usize| matches!(*operands[side], Operand::Registers(tile) if self.layout(tile) != tiling.operand(side, false));
        let like_sums = is_like_sums(0) || is_like_sums(1);
        self.multiply_sides([0, 1].map(|side| self.side(operands[side], &tiling, side, like_sums)), scale, acc, &tiling)
    }

    pub(super) fn block_scaled_mma(
        &self,
        codes: [ir::Value; 2],
        scales: [ir::Value; 2],
        acc: ir::Value,
        plan: ir::MmaPlan,
    ) -> Registers {
        let (b, tiling) = (self.b, Tiling::of(self.gpu, plan));
        let steps = tiling.depth / tiling.mma.depth;
        let side = |side: usize| {
            let [codes, scales] = [codes, scales].map(|both| both[tiling.operand_on(side)]);
            let held = Side::new(
                Supply::Held,
                b.words(&self.registers(codes), Type::I32),
                (&self.layout(codes), 8),
                &tiling,
                side,
            );
            let each = self.layout(scales).register_shape()[1] / steps;
            let scales = self.registers(scales).chunks(each as usize).flat_map(|own| b.words(own, Type::I32)).collect();
            Side { scales, step_words: held.row_words / steps, ..held }
        };
        self.multiply_sides([0, 1].map(side), None, acc, &tiling)
    }

    fn multiply_sides(
        &self,
        [mut down, mut across]: [Side; 2],
        scale: Option<ir::Value>,
        acc: ir::Value,
        tiling: &Tiling,
    ) -> Registers {
        let mma = tiling.mma;
        let [rows, columns] = mma.accumulator.map(registers_among);
        let (per_row, steps) = (across.tiles * columns, down.row_words.div_ceil(down.step_words));
        let places = |[i, j]: [u32; 2]| {
            (0..rows * columns).map(move |r| ((i * rows + r / columns) * per_row + j * columns + r % columns) as usize)
        };
        let mut sums = self.as_instruction(acc, tiling);
        let scales = scale.map(|scale| self.as_instruction(scale, tiling));
        let mut products = if scales.is_some() { vec![self.b.floats(1, 0.0); sums.len()] } else { sums.clone() };
        // Scaled products need their own registers until they are scaled. So they are computed one strip of rows at a
        // time, if keeping the other operand live takes fewer registers than that.
        let kept = across.tiles * across.rows * across.row_words;
        let strip = if scales.is_some() && (kept as usize) < sums.len() { 1 } else { down.tiles };
        for strip in (0..down.tiles).step_by(strip as usize).map(|first| first..first + strip) {
            for step in 0..steps {
                let columns: Vec<_> = (0..across.tiles).map(|j| self.fragment(&mut across, j, step)).collect();
                let rows: Vec<_> = strip.clone().map(|i| (i, self.fragment(&mut down, i, step))).collect();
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
        as_tile(sums, tiling)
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
