//! TMA descriptors (tensor maps).

use super::check;
use crate::error::Result;
use crate::gpu::Parameter;
use crate::{ALIGNMENT, Error};
use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};
use tilewright_ir::Elem;
use tilewright_passes::TensorMap;

const MAX_RANK: usize = 5;

/// CUDA 13 requires this alignment.
#[repr(C, align(128))]
struct Descriptor([u8; size_of::<sys::CUtensorMap>()]);

/// A tensor as the driver wants it: axes innermost first, with the byte strides of all but that one.
#[derive(Debug, Default, PartialEq, Eq)]
struct Geometry {
    sizes: [u64; MAX_RANK],
    strides: [u64; MAX_RANK],
    boxes: [u32; MAX_RANK],
}

impl Geometry {
    fn new(elem: Elem, axes: &[(usize, usize)], box_shape: &[u32]) -> Geometry {
        let mut geometry = Geometry::default();
        for (axis, (&(size, stride), &side)) in axes.iter().zip(box_shape).rev().enumerate() {
            let stride = stride as u64 * u64::from(elem.bytes());
            (geometry.sizes[axis], geometry.boxes[axis]) = (size as u64, side);
            if axis > 0 {
                // The stride of an axis of one element is never used, but the driver still checks its alignment.
                geometry.strides[axis - 1] = if size == 1 { stride.next_multiple_of(ALIGNMENT as u64) } else { stride };
            }
        }
        geometry
    }

    /// The geometry of a [ragged](TensorMap::ragged) map, unless the tensor has too many rows. A load faults if the map's own
    /// address is unmapped, so the map cannot simply start early. Its last axis moves it back instead, by wrapping around 2⁶⁴.
    fn ragged(elem: Elem, shape: &[usize], box_shape: &[u32], axis: usize) -> Option<Geometry> {
        let ((&columns, outer), bias) = (shape.split_last()?, u64::from(TensorMap::BIAS));
        let rows = |dims: &[usize]| dims.iter().product::<usize>() as u64;
        let (row_bytes, apart) =
            ((columns as u64 * u64::from(elem.bytes())).next_multiple_of(ALIGNMENT as u64), rows(&outer[axis + 1..]));
        (rows(outer).max(apart * u64::from(box_shape[axis])) < bias).then(|| Geometry {
            sizes: [columns as u64, box_shape[axis].into(), bias + rows(outer), bias + 1, 0],
            strides: [apart * row_bytes, row_bytes, (u64::MAX / bias + 1) - row_bytes, 0, 0],
            boxes: [box_shape[outer.len()], box_shape[axis], 1, 1, 0],
        })
    }
}

/// The L2 promotion size. A chunk that two rows share is read twice if it is evicted between the start of one and the
/// end of the other, so rows that are not a multiple of 256 bytes get the smaller size.
fn promotion(row_bytes: u64) -> sys::CUtensorMapL2promotion {
    match row_bytes % 256 {
        0 => sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        _ => sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    }
}

/// Describes a tensor with no empty axis, given the size and the stride of each. The context must be current.
pub fn encode(map: &TensorMap, elem: Elem, axes: &[(usize, usize)], address: u64) -> Result<Parameter> {
    let shape = &Vec::from_iter(axes.iter().map(|&(size, _)| size));
    let refuse = |why: String| {
        let TensorMap { box_shape, swizzle, .. } = map;
        Error::Failed(format!("no tensor map for {shape:?} {elem} in boxes of {box_shape:?}, swizzle {swizzle}: {why}"))
    };
    let rank = if map.ragged.is_some() { 4 } else { shape.len() };
    if !(1..=MAX_RANK).contains(&rank) || map.box_shape.len() != shape.len() {
        return Err(refuse(format!("both must have the same 1 to {MAX_RANK} axes")));
    }
    let swizzle = match map.swizzle {
        0 | 16 => Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        128 => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        _ => return Err(refuse("there is no such swizzle".into())),
    };
    let data_type = match elem {
        Elem::Bool | Elem::U8 | Elem::I8 | Elem::E4m3 | Elem::E4m3Fnuz | Elem::E5m2 => {
            DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8
        }
        Elem::I32 => DataType::CU_TENSOR_MAP_DATA_TYPE_INT32,
        Elem::I64 => DataType::CU_TENSOR_MAP_DATA_TYPE_INT64,
        Elem::F16 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        Elem::Bf16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        Elem::F32 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    };
    let geometry = match map.ragged {
        None => Geometry::new(elem, axes, &map.box_shape),
        Some(axis) => Geometry::ragged(elem, shape, &map.box_shape, axis)
            .ok_or_else(|| refuse(format!("it must have fewer than {} rows", TensorMap::BIAS)))?,
    };
    let mut descriptor = Descriptor([0; _]);
    // SAFETY: `descriptor` has the right size and alignment, and each array has an entry for every axis.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            (&raw mut descriptor).cast(),
            data_type,
            rank as u32,
            std::ptr::without_provenance_mut(address as usize),
            geometry.sizes.as_ptr(),
            geometry.strides.as_ptr(),
            geometry.boxes.as_ptr(),
            [1; MAX_RANK].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            promotion(geometry.strides[usize::from(map.ragged.is_some())]),
            // "None" fills with zeros; the other choice is NaN.
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    check("cuTensorMapEncodeTiled", status).map_err(|error| refuse(error.to_string()))?;
    Ok(Parameter::new(&descriptor.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_go_innermost_first_with_byte_strides() {
        assert_eq!(
            Geometry::new(Elem::Bf16, &[(32, 1 << 20), (2, 1 << 19), (512, 1024), (1024, 1)], &[1, 1, 128, 64]),
            Geometry {
                sizes: [1024, 512, 2, 32, 0],
                strides: [2048, 1 << 20, 1 << 21, 0, 0],
                boxes: [64, 128, 1, 1, 0]
            }
        );
    }

    #[test]
    fn a_ragged_map_reaches_any_row_from_its_bias() {
        let Geometry { sizes, strides, boxes } =
            Geometry::ragged(Elem::Bf16, &[3, 100, 4, 128], &[1, 16, 1, 64], 1).unwrap();
        let bias = u64::from(TensorMap::BIAS);
        assert_eq!((sizes, boxes), ([128, 16, bias + 1200, bias + 1, 0], [64, 16, 1, 1, 0]));
        // Row 2 of the tensor, as the tenth of a box.
        let terms = [9, bias + 2 - 9 * 4, bias].into_iter().zip(strides).map(|(at, stride)| at.wrapping_mul(stride));
        assert_eq!(terms.fold(0, u64::wrapping_add), 2 * 256);
        assert_eq!(Geometry::ragged(Elem::U8, &[1 << 20, 1 << 10, 32], &[16, 1, 32], 0), None);
    }

    #[test]
    fn a_single_element_has_strides_that_the_driver_takes() {
        assert_eq!(Geometry::new(Elem::F16, &[(1, 1); 3], &[1, 64, 64]).strides, [16, 16, 0, 0, 0]);
    }
}
