//! The passes, driven from source text.

mod analyses;
mod attention;
mod filetests;
mod pipelined;
mod quirks;
mod refusals;
mod stages;
mod tensor_memory;

use tilewright_dsl::{Bindings, Module};
use tilewright_ir::{Bytes, Dim, Kernel, Scalar, TensorData, Trial, interpret, verify};
use tilewright_passes::{Prepared, Refusal, Schedule, Scheduled, Target};

const GEMM: &str = "
dyn M
kernel gemm(a: [M, 256] bf16, w: [512, 256] bf16, out: mut [M, 512] bf16) {
    for (m, n) in tiles(M by BM, 512 by BN) {
        var acc: [BM, BN] f32 = 0
        for k in range(256 by BK) { acc += a[m, k] @ w[n, k].T }
        out[m, n] = bf16(acc)
    }
}";

const ATTENTION: &str = "
dyn S
kernel attend(q: [S, 64] f16, k: [S, 64] f16, v: [S, 64] f16, slots: [S] i32, out: mut [S, 64] f16) {
    for m in tiles(S by 128) {
        let rows = q[m, :]
        var total: [128] f32 = 0
        var acc: [128, 64] f32 = 0
        for n in range(S by 64) {
            let weight = exp2(rows @ k[slots[n], :].T)
            total += sum(weight, 1)
            acc += f16(weight) @ v[slots[n], :]
        }
        out[m, :] = f16(acc / total[:, None])
    }
}";

fn target(name: &str) -> Target {
    Target::gpu_named(name).unwrap()
}

/// Interprets a kernel on small whole numbers, with `rows` for its one dynamic dimension. Gives its last tensor.
fn outputs(kernel: &Kernel, rows: u32) -> Result<Vec<u8>, String> {
    let filled = |tensor: &TensorData| {
        let count: u32 = tensor.dims.iter().map(|dim| if let Dim::Static(size) = dim { *size } else { rows }).product();
        let number = |i: u32| Scalar::from((i.wrapping_mul(2_654_435_761) >> 29) as f32 - 3.0).cast(tensor.elem).bits;
        (0..count).flat_map(|i| number(i).to_le_bytes().into_iter().take(tensor.elem.bytes() as usize)).collect()
    };
    let mut tensors: Vec<Vec<u8>> = kernel.tensors.values().map(filled).collect();
    let mut bytes: Vec<_> = tensors.iter_mut().map(|tensor| Bytes::Write(tensor)).collect();
    let trial = Trial { blocks: 3 * kernel.cluster, ..Trial::default() };
    let args = vec![rows.cast_signed().into(); kernel.args.len()];
    interpret(kernel, &mut bytes, &args, &trial).map_err(|fault| fault.to_string())?;
    Ok(tensors.pop().unwrap())
}

/// Reads `BM=128,stages=3`.
fn parse_schedule(text: &str) -> Schedule {
    let mut schedule = Schedule::default();
    for (name, value) in text.split(',').filter_map(|field| field.split_once('=')) {
        let value = value.parse().unwrap();
        if schedule.set(name, value).is_err() {
            schedule.params.insert(name.to_owned(), value);
        }
    }
    schedule
}

fn specialized(source: &str, schedule: &Schedule) -> Kernel {
    let module = Module::parse("test.tile", source).unwrap_or_else(|error| panic!("{error}"));
    let kernel = module.specialize(&module.kernels()[0].name, &Bindings::default(), &schedule.params);
    kernel.unwrap_or_else(|error| panic!("{error}"))
}

fn prepared(source: &str, schedule: &Schedule) -> Result<Prepared, Refusal> {
    prepared_for(&Target::sm_90a(), source, schedule)
}

fn prepared_for(target: &Target, source: &str, schedule: &Schedule) -> Result<Prepared, Refusal> {
    let prepared = tilewright_passes::prepare(specialized(source, schedule), target, schedule)?;
    verify(&prepared.kernel).unwrap_or_else(|fault| panic!("{fault}\n{}", prepared.kernel));
    Ok(prepared)
}

fn scheduled(source: &str, schedule: &str) -> Result<Scheduled, Refusal> {
    scheduled_for(&Target::sm_90a(), source, schedule)
}

fn scheduled_for(target: &Target, source: &str, schedule: &str) -> Result<Scheduled, Refusal> {
    let prepared = prepared_for(target, source, &parse_schedule(schedule))?;
    let scheduled = tilewright_passes::schedule(&prepared, target.gpu().unwrap())?;
    verify(&scheduled.kernel).unwrap_or_else(|fault| panic!("{fault}\n{}", scheduled.kernel));
    Ok(scheduled)
}
