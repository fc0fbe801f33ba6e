//! A matrix of 4-bit integers, eight to a 32-bit word, as AWQ, GPTQ and compressed-tensors pack them.

use super::view::View;
use std::ops::Range;

/// For each of the eight numbers of a word, its nibble, counted from the lowest.
pub type Order = [u8; 8];
pub const IN_ORDER: Order = [0, 1, 2, 3, 4, 5, 6, 7];
pub const AWQ_ORDER: Order = [0, 4, 1, 5, 2, 6, 3, 7];

#[derive(Clone)]
pub struct Nibbles {
    pub words: View,
    /// If set, a word holds one column of eight rows. Otherwise it holds eight columns of a row, in order.
    down: Option<Order>,
    /// Added to each number, modulo 16.
    offset: u8,
    /// The row and the column at which this part starts, and its number of columns.
    origin: [usize; 2],
    columns: usize,
}

impl Nibbles {
    pub fn across(words: View) -> Nibbles {
        Nibbles { columns: 8 * words.columns, words, down: None, offset: 0, origin: [0, 0] }
    }

    pub fn down(words: View, order: Order, offset: u8) -> Nibbles {
        Nibbles { columns: words.columns, words, down: Some(order), offset, origin: [0, 0] }
    }

    pub fn cut(&self, [rows, columns]: [Range<usize>; 2]) -> Nibbles {
        let origin = [self.origin[0] + rows.start, self.origin[1] + columns.start];
        Nibbles { origin, columns: columns.len(), ..self.clone() }
    }

    fn bytes(&self, row: usize, words: Range<usize>) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(4 * words.len());
        self.words.cut([row..row + 1, words]).append_row(0, &mut bytes);
        bytes
    }

    /// One number in each byte.
    pub fn row(&self, row: usize) -> Vec<u8> {
        let (row, first) = (self.origin[0] + row, self.origin[1]);
        let Some(order) = self.down else {
            let bytes = self.bytes(row, first / 8..(first + self.columns).div_ceil(8));
            return bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).skip(first % 8).take(self.columns).collect();
        };
        let (bytes, shift) = (self.bytes(row / 8, first..first + self.columns), 4 * order[row % 8]);
        let number = |word: &[u8; 4]| ((u32::from_le_bytes(*word) >> shift) as u8).wrapping_add(self.offset) & 15;
        bytes.as_chunks().0.iter().map(number).collect()
    }

    /// Two numbers in each byte, the low nibble first. The part's columns must start and end at multiples of eight.
    pub fn packed_row(&self, row: usize) -> Vec<u8> {
        match self.down {
            Some(_) => self.row(row).as_chunks().0.iter().map(|[low, high]| low | high << 4).collect(),
            None => self.bytes(self.origin[0] + row, self.origin[1] / 8..(self.origin[1] + self.columns) / 8),
        }
    }
}
