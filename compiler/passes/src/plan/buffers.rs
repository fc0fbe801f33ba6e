//! The shapes of shared buffers, and how threads share a copy into one.

use crate::Gpu;
use crate::analysis::alignment::COPY_BYTES;
use tilewright_ir::{BufferData, Digit, Elem, Layout, Type};

/// The widest swizzle whose panels cut `columns` evenly.
pub fn swizzle_for(elem: Elem, columns: u32) -> Option<u32> {
    [128, 64, 32].into_iter().find(|&bytes| (columns * elem.bytes()).is_multiple_of(bytes))
}

/// A buffer of one slot, not yet given its place.
pub fn buffer(elem: Elem, rows: u32, columns: u32, swizzle: u32) -> BufferData {
    BufferData { elem, rows, columns, swizzle, pad: 0, slots: 1, pipeline: None, offset: 0, stride: 0 }
}

/// A buffer for a tile of up to two axes that only threads read. With fewer it is a column.
pub fn buffer_for_threads(Type { elem, shape }: &Type) -> BufferData {
    let (rows, columns) = (shape.first().copied().unwrap_or(1), shape.get(1).copied().unwrap_or(1));
    let widest = if rows.is_multiple_of(8) { 128 } else { COPY_BYTES };
    buffer(*elem, rows, columns, 1 << ((columns * elem.bytes()) | widest).trailing_zeros())
}

/// How threads share the copy of a tile of `rank` axes into a buffer. Lanes cover one panel's row, so that a warp
/// reads whole cache lines, writes all banks once, and needs few rows' addresses.
///
/// Without a producer, the threads that a small tile leaves over repeat the others' work. A branch around it would cut the
/// loop in two.
pub fn copy_layout(buffer: &BufferData, rank: usize, gpu: &Gpu, warps: u32) -> Layout {
    widening_layout(buffer, buffer.elem, rank, gpu, warps)
}

/// The same for a tile that is loaded as `elem`s, and widened on its way. A thread still loads 16 bytes at a time.
pub fn widening_layout(buffer: &BufferData, elem: Elem, rank: usize, gpu: &Gpu, mut warps: u32) -> Layout {
    let unit = buffer.swizzle.min(COPY_BYTES * (buffer.elem.bytes() / elem.bytes()).max(1));
    let across = buffer.swizzle / unit;
    let mut down = gpu.lanes / across;
    if !gpu.specializes_warps {
        down = down.min(buffer.rows.next_power_of_two());
        warps = (1..warps).find(|&some| warps.is_multiple_of(some) && some * down >= buffer.rows).unwrap_or(warps);
    }
    let rows =
        vec![Digit::lane(down, across), Digit::warp(warps, 1), Digit::register(buffer.rows.div_ceil(down * warps))];
    let panels = Digit::register(buffer.columns / buffer.panel_columns());
    let columns = vec![Digit::register(unit / buffer.elem.bytes()), Digit::lane(across, 1), panels];
    Layout::new([rows, columns].into_iter().take(rank).collect())
}

/// How threads share the positions of gathered rows that TMA copies in runs. A run lies in neighbouring lanes, and the warps have
/// as few runs each as they can.
pub fn run_layout(buffer: &BufferData, run: u32, gpu: &Gpu, warps: u32) -> Layout {
    let lanes = buffer.rows.div_ceil(warps).next_power_of_two().clamp(run, gpu.lanes);
    let rows = vec![Digit::lane(lanes, 1), Digit::warp(warps, 1), Digit::register(buffer.rows.div_ceil(lanes * warps))];
    Layout::new(vec![rows, vec![Digit::register(buffer.columns)]])
}

/// How threads share a tile that was loaded as the transpose of what its buffer holds. Each has a few neighbours both
/// ways, so that its loads are wide and so are its stores, and the lanes of one store cover a panel's row.
pub fn transposing_layout(buffer: &BufferData, lanes: u32, warps: u32) -> Layout {
    let (loaded, stored) = (COPY_BYTES / buffer.elem.bytes(), COPY_BYTES / 2 / buffer.elem.bytes());
    let across = buffer.panel_columns() / stored;
    let down = (lanes / across).min(buffer.rows.div_ceil(loaded).next_power_of_two());
    let panels = buffer.columns / buffer.panel_columns();
    let strips = buffer.rows.div_ceil(loaded * down);
    let high = (1..=warps).rfind(|&high| warps.is_multiple_of(high) && high <= strips).unwrap_or(1);
    let wide = (1..=panels).rfind(|&wide| (warps / high).is_multiple_of(wide)).unwrap_or(1);
    let rest = Digit::register(strips.div_ceil(high));
    let rows = vec![Digit::register(loaded), Digit::lane(down, across), Digit::warp(high, 1), rest];
    let rest = Digit::register(panels.div_ceil(wide));
    Layout::new(vec![rows, vec![Digit::register(stored), Digit::lane(across, 1), Digit::warp(wide, high), rest]])
}
