//! The printer, verifier and interpreter, on kernels built by hand.

mod peers;
mod scheduled;
mod tile;

use tilewright_ir::{Bytes, Dim, Elem, Fault, Index, Kernel, Scalar, Tensor, TensorData, Trial, Value, interpret};

fn tensor(kernel: &mut Kernel, name: &str, elem: Elem, dims: &[u32], mutable: bool) -> Tensor {
    let dims = dims.iter().map(|&size| Dim::Static(size)).collect();
    kernel.tensors.push(TensorData::dense(name.into(), elem, dims, mutable))
}

fn span(start: Value, len: u32) -> Index {
    Index::Span { start, len, end: None }
}

/// Runs a kernel on tensors given as whole numbers, and gives what the last one then holds.
fn run(kernel: &Kernel, numbers: &[&[i32]], trial: Trial) -> Result<Vec<i32>, Fault> {
    let encode = |(tensor, numbers): (&TensorData, &&[i32])| -> Vec<u8> {
        let bits = numbers.iter().map(|&number| Scalar::from(number).cast(tensor.elem).bits);
        bits.flat_map(|bits| bits.to_le_bytes().into_iter().take(tensor.elem.bytes() as usize)).collect()
    };
    let mut storage: Vec<_> = kernel.tensors.values().zip(numbers).map(encode).collect();
    let mut bytes: Vec<_> = storage.iter_mut().map(|bytes| Bytes::Write(bytes)).collect();
    interpret(kernel, &mut bytes, &[], &trial)?;
    let elem = kernel.tensors.values().last().unwrap().elem;
    let words = storage.last().unwrap().as_chunks().0.iter();
    Ok(words.map(|word: &[u8; 4]| Scalar::from_bytes(elem, word).to_i32()).collect())
}

#[track_caller]
fn assert_fault<T: std::fmt::Debug>(outcome: Result<T, Fault>, reason: &str) {
    let message = outcome.expect_err(reason).message;
    assert!(message.contains(reason), "expected \"{reason}\", found \"{message}\"");
}
