//! Rounds weights to a format, to nearest and with no calibration.

use crate::format::{E2M1, FP8_BLOCK, MX_BLOCK};
use half::{bf16, f16};
use tilewright_ir::Elem;

const E4M3_MOST: f32 = 448.0;

/// The bytes of the codes, of the scales, and of the zero points.
pub type Encoded = [Vec<u8>; 3];

/// `elem` is a float of 16 or 32 bits, or `i32`.
pub fn plain(numbers: &[f32], elem: Elem) -> Vec<u8> {
    match elem {
        Elem::Bf16 => numbers.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
        Elem::F16 => numbers.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
        Elem::I32 => numbers.iter().flat_map(|&x| (x as i32).to_le_bytes()).collect(),
        _ => numbers.iter().flat_map(|x| x.to_le_bytes()).collect(),
    }
}

fn largest(numbers: &[f32]) -> f32 {
    numbers.iter().fold(0.0, |most, x| most.max(x.abs()))
}

/// Quantises `rows`, which make up one row of scale blocks.
pub fn fp8_block(rows: &[Vec<f32>]) -> Encoded {
    let mut scales = vec![1e-10f32; rows[0].len().div_ceil(FP8_BLOCK)];
    for row in rows {
        row.chunks(FP8_BLOCK).zip(&mut scales).for_each(|(block, most)| *most = most.max(largest(block)));
    }
    scales.iter_mut().for_each(|scale| *scale /= E4M3_MOST);
    let mut codes = Vec::with_capacity(rows.len() * rows[0].len());
    for (block, scale) in rows.iter().flat_map(|row| row.chunks(FP8_BLOCK).zip(&scales)) {
        codes.extend(block.iter().map(|x| e4m3(x / scale)));
    }
    [codes, plain(&scales, Elem::F32), Vec::new()]
}

/// Rounds to nearest even, saturating. It works on the bits for speed, because a model has billions of weights.
fn e4m3(x: f32) -> u8 {
    let size = x.abs().min(E4M3_MOST);
    let code = if x.is_nan() {
        0x7f
    } else if size < 1.0 / 64.0 {
        (size * 512.0).round_ties_even() as u32
    } else {
        let bits = size.to_bits();
        ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - (120 << 3)
    };
    code as u8 | (x.to_bits() >> 24) as u8 & 0x80
}

/// Encodes a magnitude as E2M1, without the sign bit. Ties go to the even code.
fn e2m1(size: f32) -> u8 {
    let passed = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5.0];
    passed.into_iter().map(u8::from).sum()
}

/// Quantises to MXFP4. A block's scale either clips its largest weight or leaves the top codes unused, whichever gives
/// the smaller error.
pub fn mxfp4(rows: &[Vec<f32>]) -> Encoded {
    let [mut codes, mut scales, zeros] = Encoded::default();
    for block in rows.iter().flat_map(|row| row.chunks(MX_BLOCK)) {
        let unit = |exponent: u32| f32::from_bits(exponent << 23);
        let loss = |exponent: u32| -> f32 {
            let sizes = block.iter().map(|x| x.abs() / unit(exponent));
            sizes.map(|size| (size - E2M1[usize::from(e2m1(size))]).powi(2)).sum()
        };
        let clipping = (largest(block).to_bits() >> 23).clamp(3, 254) - 2;
        let exponent = clipping + u32::from(4.0 * loss(clipping + 1) < loss(clipping));
        let code = |x: f32| e2m1(x.abs() / unit(exponent)) | u8::from(x < 0.0) << 3;
        codes.extend(block.chunks_exact(2).map(|pair| code(pair[0]) | code(pair[1]) << 4));
        scales.push(if block.iter().all(|x| x.is_finite()) { exponent as u8 } else { 255 });
    }
    [codes, scales, zeros]
}

/// Makes each `e4m3` the `e4m3fnuz` of half its value. Only -0 and NaN get other bytes.
pub fn halve_codes(codes: &mut [u8]) {
    for code in codes {
        *code = match *code {
            0x80 => 0,
            0x7f | 0xff => 0x80,
            other => other,
        };
    }
}

pub fn double_scales(scales: &mut [u8]) {
    scales.as_chunks_mut().0.iter_mut().for_each(|scale| *scale = (2.0 * f32::from_le_bytes(*scale)).to_le_bytes());
}
