//! From tensors and settings to bindings, and back to shapes.

use crate::harness::tile_sizes;
use insta::assert_snapshot;
use tilewright_dsl::{Bindings, Call, Module, Signature, library};
use tilewright_ir::Elem::{self, Bf16, F16, F32, U8};

const PACKED: &str = "
    type T = bf16; type Out = T; type Unused = f32
    dyn M, OTHER
    const MODE in [\"fast\", \"exact\"]; const GAIN = 1.0; const IDLE = 1
    tune BN in [32, 64]; tune SPARE in [1]
    fn gain() { if MODE == \"fast\" { GAIN } else { EXTRA * BN * BM } }
    kernel k(w: [N, K / 2] u8, scales?: [cdiv(N, 128)] f32, a: [M, K] T, eps: f32, out: mut [M, 2 * N] Out) {
        out[0, 0] = Out(gain())
    }
    kernel other(x: [OTHER, EXTRA] Unused) { }";

fn packed() -> Signature {
    Module::parse("packed.tile", PACKED).unwrap().signature("k").unwrap().clone()
}

fn infer(settings: &[(&str, &str)], tensors: &[(&str, Elem, &[usize])]) -> String {
    let (signature, mut call) = (packed(), Call::default());
    let set = settings.iter().try_for_each(|(name, text)| signature.set(&mut call, name, text));
    let out = set.and_then(|()| signature.infer(&mut call, tensors)).and_then(|()| signature.tensor_type(&call, "out"));
    out.map_or_else(
        |error| error.to_string(),
        |out| format!("{out:?} with {}", signature.resolve(&call.bindings).unwrap()),
    )
}

#[test]
fn it_holds_only_what_the_kernel_uses() {
    let signature = packed();
    assert_eq!(signature.settable().collect::<Vec<_>>(), ["M", "N", "K", "EXTRA", "GAIN", "MODE", "T", "Out", "eps"]);
    let tuning: Vec<_> = signature.tuning.iter().map(|param| (param.name.as_str(), &param.candidates[..])).collect();
    assert_eq!(tuning, [("BM", &[][..]), ("BN", &[32, 64])]);
}

#[test]
fn inference() {
    let (w, a) = (("w", U8, &[200, 8][..]), ("a", F16, &[0, 16][..]));
    assert_snapshot!(infer(&[], &[w, a]), @"(F16, [0, 400]) with GAIN=1.0,K=16,MODE=fast,N=200,Out=f16,T=f16");
    assert_snapshot!(infer(&[(" out", "F32"), ("Mode", "EXACT "), ("gain", "2")], &[w, a, ("scales", F32, &[2])]), @"(F32, [0, 400]) with GAIN=2.0,K=16,MODE=exact,N=200,Out=f32,T=f16,scales");
    assert_snapshot!(infer(&[("m", "3"), ("n", "5")], &[]), @"(Bf16, [3, 10]) with GAIN=1.0,MODE=fast,N=5,Out=bf16,T=bf16");
    assert_snapshot!(infer(&[], &[w, ("a", F16, &[3, 18])]), @r"
    tensor `w` is [200, 8] u8, but its axis 1 should be K / 2 = 9
     |
     = help: kernel `k` takes `w: [N, K / 2] u8`
    ");
    assert_snapshot!(infer(&[("m", "4")], &[w, a]), @r"
    tensor `a` is [0, 16] f16, but its axis 0 should be M = 4 (as set)
     |
     = help: kernel `k` takes `a: [M, K] T`
    ");
    assert_snapshot!(infer(&[], &[w, a, ("out", F32, &[1, 400])]), @r"
    tensor `out` is [1, 400] f32, but its axis 0 should be M = 0 (from `a`)
     |
     = help: kernel `k` takes `out: mut [M, 2 * N] Out`
    ");
    assert_snapshot!(infer(&[("t", "bf16")], &[w, a]), @r"
    tensor `a` is [0, 16] f16, but its type should be T = bf16 (as set)
     |
     = help: kernel `k` takes `a: [M, K] T`
    ");
    assert_snapshot!(infer(&[], &[("w", Bf16, &[200, 8]), a]), @r"
    tensor `w` is [200, 8] bf16, but its type should be u8
     |
     = help: kernel `k` takes `w: [N, K / 2] u8`
    ");
    assert_snapshot!(infer(&[], &[("a", F16, &[16])]), @r"
    tensor `a` is [16] f16, but its rank should be 2
     |
     = help: kernel `k` takes `a: [M, K] T`
    ");
    assert_snapshot!(infer(&[], &[("a", F16, &[1 << 31, 0])]), @"axis 0 of tensor `a` is 2147483648 long; the limit is 1073741824");
    assert_snapshot!(infer(&[], &[("b", F16, &[16])]), @"kernel `k` has no tensor `b`; it has `w`, `scales`, `a` and `out`");
    assert_snapshot!(infer(&[], &[a]), @r"
    kernel `k` needs a value for `N`
     |
     = help: kernel `k` takes `out: mut [M, 2 * N] Out`
    ");
}

#[test]
fn bad_settings() {
    let settings = [("q", "1"), ("m", "-1"), ("n", "2.5"), ("t", "f64"), ("mode", "slow"), ("gain", "x"), ("eps", "")];
    assert_snapshot!(settings.map(|setting| infer(&[setting], &[])).join("\n"), @r"
    kernel `k` has nothing to set named `q`; it has `M`, `N`, `K`, `EXTRA`, `GAIN`, `MODE`, `T`, `Out` and `eps`
    `M` should be a size from 0 to 1073741824, but is `-1`
    `N` should be a size from 0 to 1073741824, but is `2.5`
    `T` should be `bool`, `u8`, `i8`, `i32`, `i64`, `e4m3`, `e4m3fnuz`, `e5m2`, `f16`, `bf16` or `f32`, but is `f64`
    `MODE` should be `fast` or `exact`, but is `slow`
    `GAIN` should be a number, but is `x`
    `eps` should be a number, but is ``
    ");
}

#[test]
fn specializing_takes_only_what_is_present() {
    let gemm = library::module("gemm").unwrap();
    let bindings = Bindings::default().with("N", 8).with("K", 8).with("ELSEWHERE", true);
    let tensors = |bindings: &Bindings| {
        let kernel = gemm.specialize("gemm", bindings, &tile_sizes()).unwrap();
        kernel.tensors.values().map(|tensor| format!("{} {}", tensor.name, tensor.elem)).collect::<Vec<_>>()
    };
    assert_eq!(tensors(&bindings), ["a bf16", "w bf16", "out bf16"]);
    assert_eq!(
        tensors(&bindings.clone().with_type("T", F16).with_tensor("bias")),
        ["a f16", "w f16", "bias f16", "out f16"]
    );
    let error = |kernel, bindings: &Bindings| gemm.specialize(kernel, bindings, &Default::default()).unwrap_err();
    assert_eq!(error("gemm", &bindings).message(), "kernel `gemm` needs a value for `BM`");
    assert_eq!(error("gemm", &Bindings::default()).message(), "kernel `gemm` needs a value for `K`");
    assert_eq!(
        error("gem", &bindings).message(),
        "gemm.tile has no kernel `gem`; it has `quantize`, `quantize_rows` and `gemm`"
    );
}
