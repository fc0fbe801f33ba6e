//! The MLIR builder, through LLVM to PTX.

use crate::Error;
use crate::elementwise::{Elementwise, Hardware};
use crate::llvm::{Llvm, Output};
use crate::mlir::{Builder, Predicate, Type, Value};
use tilewright_ir::Elem;

fn ptx(body: impl FnOnce(&Builder, Value)) -> Result<String, Error> {
    let llvm = Llvm::new("nvptx64-nvidia-cuda", "sm_90a", "+ptx80", "default<O2>")?;
    let b = llvm.builder();
    let attributes = [("nvvm.kernel", "unit"), ("nvvm.reqntid", "array<i32: 128, 1, 1>")];
    b.function("example", &[(Type::pointer(1), "llvm.align = 16")], &attributes, |params| {
        body(&b, params[0]);
        None
    });
    Ok(String::from_utf8(llvm.compile(b, Output::Assembly)?).unwrap())
}

#[test]
fn every_kind_of_operation_reaches_ptx() {
    let text = ptx(|b, out| {
        let math = Elementwise::new(b, Hardware::GPU);
        let thread = b.value("nvvm.read.ptx.sreg.tid.x", &[], Type::I32, &[]);
        let shared = b.offset(b.external_global("shared", 0, 1024, 3), b.mul_const(thread, 4));
        let sums = b.for_loop(b.i32(0), thread, b.i32(1), &[b.floats(1, 0.0)], |i, sums| {
            let pair = b.asm("mov.b32 $0, $2;\n\tmov.b32 $1, $2;", "=f,=f,r,~{memory}", &[i], &[Type::F32; 2]);
            vec![b.add(b.mul(pair[0], pair[1]), b.add(sums[0], b.load(Type::F32, shared, 4)))]
        });
        let power = b.intrinsic("llvm.nvvm.ex2.approx.ftz", &sums, &[Type::F32])[0];
        let same = b.pure_asm("", "=f,0", &[power], &[Type::F32])[0];
        let pair = math.cast(b.pack(&[power, same]), Elem::F32, Elem::Bf16);
        b.when(b.compare(Predicate::Below, thread, b.i32(7)), || b.store(pair, out, 4));
        let slot = b.alloca(4, 4);
        b.store(same, slot, 4);
        math.atomic(tilewright_ir::AtomicOp::Add, Elem::F32, out, &[b.load(Type::F32, slot, 4)], &[], || b.i64(0));
    })
    .unwrap();
    for wanted in [".entry example", ".reqntid 128", "ld.shared", "ex2.approx.ftz", "cvt.rn.bf16x2.f32", "add.f32"] {
        assert!(text.contains(wanted), "no {wanted} in {text}");
    }
    assert!(!text.contains("fma."), "a product and a sum were contracted: {text}");
    assert!(!text.contains("mul.wide"), "a shared address is 64 bits wide: {text}");
}

#[test]
fn a_barrier_between_two_divergent_branches_is_not_copied_into_them() {
    let text = ptx(|b, out| {
        let thread = b.value("nvvm.read.ptx.sreg.tid.x", &[], Type::I32, &[]);
        let is_early = b.compare(Predicate::Below, thread, b.i32(7));
        b.when(is_early, || b.store(thread, out, 4));
        b.asm("bar.sync 1, 128;", "~{memory}", &[], &[]);
        b.when(is_early, || b.store(b.i32(1), out, 4));
    })
    .unwrap();
    assert_eq!(text.matches("bar.sync").count(), 1, "{text}");
}

#[test]
fn an_invalid_module_is_an_error_that_names_the_operation() {
    let error = ptx(|b, out| b.store(b.add(b.i32(1), b.i64(1)), out, 4)).unwrap_err();
    assert!(matches!(&error, Error::Internal(message) if message.contains("arith.addi")), "{error}");
}
