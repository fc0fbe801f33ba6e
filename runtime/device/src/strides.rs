//! Arithmetic on the strides of tensors that are not dense. Sizes and strides are in elements, unless a name says bytes.

/// The strides of a dense row-major tensor.
pub fn dense_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

pub fn is_dense(shape: &[usize], strides: &[usize]) -> bool {
    let step =
        |inner: usize, (&size, &stride): (&usize, &usize)| (size == 1 || stride == inner).then_some(inner * size);
    shape.contains(&0) || shape.iter().zip(strides).rev().try_fold(1, step).is_some()
}

/// The elements from the first to the last, both included.
pub fn extent(shape: &[usize], strides: &[usize]) -> usize {
    let reach = |end: usize, (&size, &stride): (&usize, &usize)| end.saturating_add(stride.saturating_mul(size - 1));
    if shape.contains(&0) { 0 } else { shape.iter().zip(strides).fold(1, reach) }
}

/// The strides that give the same elements another shape of the same size, if there are any.
pub fn viewed_strides(shape: &[usize], strides: &[usize], new_shape: &[usize]) -> Option<Vec<usize>> {
    let mut old = shape.iter().zip(strides).rev().filter(|(size, _)| **size > 1);
    // The positions that are left of a run of old axes that are contiguous with each other, and their stride.
    let (mut left, mut stride, mut new_strides) = (1, 1, vec![0; new_shape.len()]);
    for (own, &size) in new_strides.iter_mut().zip(new_shape).rev() {
        while left % size != 0 {
            let (&more, &theirs) = old.next()?;
            stride = if left == 1 { theirs } else { Some(stride).filter(|stride| stride * left == theirs)? };
            left *= more;
        }
        (*own, left, stride) = (stride, left / size, stride * size);
    }
    Some(new_strides)
}

/// False only if no two positions are the same element.
pub fn may_repeat(shape: &[usize], strides: &[usize]) -> bool {
    let mut axes: Vec<_> = strides.iter().zip(shape).filter(|(_, size)| **size > 1).collect();
    axes.sort();
    let step =
        |inner: usize, (&stride, &size): (&usize, &usize)| (stride >= inner).then(|| inner + stride * (size - 1));
    axes.into_iter().try_fold(1, step).is_none()
}

/// The bytes of a tensor: where it starts, the size of an element, and each axis's size and stride in bytes.
pub struct Footprint {
    pub address: usize,
    pub element_bytes: usize,
    pub axes: Vec<(usize, usize)>,
}

impl Footprint {
    /// Whether two tensors keep to separate parts of each period of some stride, as slices of columns do.
    pub fn interleaves(&self, other: &Footprint) -> bool {
        let periods = self.axes.iter().chain(&other.axes).map(|&(_, stride)| stride).filter(|&stride| stride > 0);
        periods.into_iter().any(|period| {
            let apart = (other.address % period + period - self.address % period) % period;
            self.width(period) <= apart && apart + other.width(period) <= period
        })
    }

    /// The bytes that it spans along the axes that do not move by whole periods.
    fn width(&self, period: usize) -> usize {
        let within = self.axes.iter().filter(|(_, stride)| !stride.is_multiple_of(period));
        self.element_bytes + within.map(|(size, stride)| (size - 1) * stride).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    fn offsets(shape: &[usize], strides: &[usize]) -> Vec<usize> {
        let step = |rows: Vec<usize>, (&size, &stride): (&usize, &usize)| {
            rows.into_iter().flat_map(|row| (0..size).map(move |at| row + at * stride)).collect()
        };
        shape.iter().zip(strides).fold(vec![0], step)
    }

    fn all_strides() -> impl Iterator<Item = [usize; 2]> {
        (0..13).flat_map(|outer| (0..13).map(move |inner| [outer, inner]))
    }

    #[test]
    fn a_view_has_the_same_elements_in_the_same_order() {
        for strides in all_strides() {
            for new in [&[12][..], &[1, 3, 4], &[3, 2, 2], &[6, 2], &[2, 6], &[3, 1, 4, 1]] {
                let viewed = viewed_strides(&[3, 4], &strides, new);
                assert_eq!(viewed.is_some(), new.contains(&3) || strides[0] == 4 * strides[1], "{strides:?} {new:?}");
                viewed.inspect(|it| assert_eq!(offsets(new, it), offsets(&[3, 4], &strides)));
            }
        }
    }

    #[test]
    fn what_is_called_disjoint_is() {
        let footprint = |address, [outer, inner]: [usize; 2]| Footprint {
            address,
            element_bytes: 1,
            axes: vec![(3, outer), (2, inner)],
        };
        for first in all_strides() {
            let own = BTreeSet::from_iter(offsets(&[3, 2], &first));
            assert!(own.len() == 6 || may_repeat(&[3, 2], &first));
            for (second, apart) in all_strides().flat_map(|it| (0..9).map(move |apart| (it, apart))) {
                let meets = offsets(&[3, 2], &second).iter().any(|it| own.contains(&(it + apart)));
                assert!(!(meets && footprint(7, first).interleaves(&footprint(7 + apart, second))));
            }
        }
        assert!(footprint(7, [6, 1]).interleaves(&footprint(11, [6, 1])) && !may_repeat(&[3, 2], &[1, 3]));
    }
}
