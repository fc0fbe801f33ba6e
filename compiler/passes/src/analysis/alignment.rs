//! What a view's indices and its tensor's shape allow: how wide its accesses may be, and how far they reach.

use tilewright_ir::{Dim, Facts, Index, Kernel, MAX_DIM, View};

/// The unit of asynchronous and TMA copies, and the widest access of a thread.
pub const COPY_BYTES: u32 = 16;

/// The most neighbours along the tile's last axis, a power of two, that always form one aligned access of at most
/// `COPY_BYTES` and are in bounds or out of bounds together.
pub fn access_width(kernel: &Kernel, facts: &Facts, view: &View) -> u32 {
    let tensor = &kernel.tensors[view.tensor];
    let (Some(&Index::Span { start, len, end }), Some(&dim)) = (view.index.last(), tensor.dims.last()) else {
        return 1;
    };
    let size = if tensor.is_aligned() { kernel.known_multiple(dim) } else { 1 };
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
    let mut reach = Some(0u64);
    for (axis, (index, &dim)) in view.index.iter().zip(&tensor.dims).enumerate() {
        let positions = match *index {
            Index::At(_) => continue,
            Index::Span { len, .. } => len.into(),
            Index::Gather(_) => size(dim),
        };
        let times =
            |bytes: u64, &factor: &Dim| bytes.checked_mul(size(factor)).filter(|_| matches!(factor, Dim::Static(_)));
        let stride = tensor.stride(axis).iter().try_fold(tensor.elem.bytes().into(), times);
        reach = stride.zip(reach).and_then(|(stride, reach)| reach.checked_add(stride.checked_mul(positions)?));
    }
    reach.is_some_and(|reach| reach < 1 << 31)
}

/// Whether a view's tensor is the same size in every launch, as a model's weights are and its activations are not.
pub fn is_weight(kernel: &Kernel, view: &View) -> bool {
    kernel.tensors[view.tensor].dims.iter().all(|dim| matches!(dim, Dim::Static(_)))
}
