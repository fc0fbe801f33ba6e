//! What a view allows: how wide its accesses may be, and which engine can copy it.

use crate::Gpu;
use tilewright_ir::{BufferData, Digit, Dim, Elem, Engine, Facts, Index, Kernel, Layout, MAX_DIM, Type, View};

/// The unit of asynchronous and bulk copies, and the widest access of a thread.
pub const COPY_BYTES: u32 = 16;

/// The most axes that a tensor map has.
const MAX_BULK_RANK: usize = 5;

/// The most neighbours along the tile's last axis, a power of two, that always form one aligned access of at most
/// `COPY_BYTES` and are in bounds or out of bounds together.
pub fn access_width(kernel: &Kernel, facts: &Facts, view: &View) -> u32 {
    let tensor = &kernel.tensors[view.tensor];
    let (Some(&Index::Span { start, len, end }), Some(&dim)) = (view.index.last(), tensor.dims.last()) else {
        return 1;
    };
    let size = kernel.known_multiple(dim);
    let fits = |width: &u32| {
        let aligned = |value| facts.get(value).is_multiple_of(*width);
        len.is_multiple_of(*width) && size.is_multiple_of(*width) && aligned(start) && end.is_none_or(aligned)
    };
    [16, 8, 4, 2].into_iter().filter(|width| width * tensor.elem.bytes() <= COPY_BYTES).find(fits).unwrap_or(1)
}

/// Whether the elements of a view that are in bounds lie within 2 GiB after its first.
pub fn is_near(kernel: &Kernel, view: &View) -> bool {
    let tensor = &kernel.tensors[view.tensor];
    let size = |dim: Dim| u64::from(if let Dim::Static(size) = dim { size } else { MAX_DIM });
    let (mut stride, mut reach) = (Some(u64::from(tensor.elem.bytes())), Some(0u64));
    for (index, &dim) in view.index.iter().zip(&tensor.dims).rev() {
        let positions = match *index {
            Index::At(_) => 0,
            Index::Span { len, .. } => len.into(),
            Index::Gather(_) => size(dim),
        };
        if positions > 0 {
            reach = stride.zip(reach).and_then(|(stride, reach)| reach.checked_add(stride.checked_mul(positions)?));
        }
        stride = stride.filter(|_| matches!(dim, Dim::Static(_))).and_then(|stride| stride.checked_mul(size(dim)));
    }
    reach.is_some_and(|reach| reach < 1 << 31)
}

/// The fastest engine that can copy a view into a buffer.
pub fn engine_for(kernel: &Kernel, facts: &Facts, gpu: &Gpu, view: &View, buffer: &BufferData) -> Engine {
    let tensor = &kernel.tensors[view.tensor];
    let is_box = |index: &Index| matches!(index, Index::At(_) | Index::Span { end: None, .. });
    let (widest, unit) = (access_width(kernel, facts, view) * tensor.elem.bytes(), buffer.swizzle.min(COPY_BYTES));
    let in_order = || widest >= unit && is_near(kernel, view) && buffer.panel_bytes() >= unit * gpu.lanes;
    if !gpu.async_bytes.contains(&widest.min(unit)) || (gpu.async_in_lane_order && !in_order()) {
        Engine::Threads
    } else if gpu.bulk_box > 0
        && widest == COPY_BYTES
        && buffer.swizzle > COPY_BYTES
        && view.index.iter().all(is_box)
        && tensor.dims.len() <= MAX_BULK_RANK
        && !tensor.dims.contains(&Dim::Static(0))
    {
        Engine::Bulk { multicast: false }
    } else {
        Engine::Async
    }
}

/// Whether a view's tensor is the same size in every launch, as a model's weights are and its activations are not.
pub fn is_weight(kernel: &Kernel, view: &View) -> bool {
    kernel.tensors[view.tensor].dims.iter().all(|dim| matches!(dim, Dim::Static(_)))
}

/// The widest swizzle whose panels cut `columns` evenly.
pub fn swizzle_for(elem: Elem, columns: u32) -> Option<u32> {
    [128, 64, 32].into_iter().find(|&bytes| (columns * elem.bytes()).is_multiple_of(bytes))
}

/// A buffer of one slot, not yet given its place.
pub fn buffer(elem: Elem, rows: u32, columns: u32, swizzle: u32) -> BufferData {
    BufferData { elem, rows, columns, swizzle, slots: 1, ring: None, offset: 0, stride: 0 }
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
/// In a skewed loop, the threads that a small tile leaves over repeat the others' work. A branch around it would cut the
/// loop in two.
pub fn copy_layout(buffer: &BufferData, rank: usize, gpu: &Gpu, mut warps: u32) -> Layout {
    let unit = buffer.swizzle.min(COPY_BYTES);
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

/// How threads share a tile that was loaded as the transpose of what its buffer holds. Each has a few neighbours both
/// ways, so that its loads are wide and so are its stores, and the lanes of one store cover a panel's row.
pub fn turning_layout(buffer: &BufferData, lanes: u32, warps: u32) -> Layout {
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
