//! GEMM, preceded by a kernel that quantises `a` if the format needs that; and a GEMM for each head.

use super::formats::{self, Format, dynamic, fixed, optional, tensor};
use crate::recipe::{Arrangement, Recipe, Request};
use crate::{Error, Result};
use tilewright_dsl::{ElemRef, Signature, Size, TensorParam};
use tilewright_ir::Elem::F32;

pub const GEMM: Recipe = Recipe {
    name: "gemm",
    file: "gemm",
    kernels: &["quantize", "quantize_rows", "gemm"],
    tiles_tokens: true,
    interface,
    deduce: |request| formats::deduce(request, "w").into_iter().collect(),
    complete: |values| formats::complete(values, "a", &[("w", "K")]),
    arrange: |values, hardware| {
        let mut arrangement = Arrangement::new(values.hints());
        formats::arrange(
            values,
            hardware,
            &mut arrangement,
            ["a", "a_scale", "a_row_scale"],
            &[["w", "w_scale", "w_row_scale"]],
        );
        arrangement
    },
    pins: super::invariance::products,
    cost: |values| (2.0 * values.product(&["M", "N", "K"]), 0.0),
    ..Recipe::FILE
};

pub const HEAD_GEMM: Recipe = Recipe {
    name: "head_gemm",
    file: "head_gemm",
    kernels: &["head_gemm"],
    deduce: |request| {
        let [a, w] = ["a", "w"].map(|name| request.tensor(name)?.shape.last());
        a.zip(w).map(|(a, w)| ("KEPT", a.saturating_sub(*w))).into_iter().collect()
    },
    complete: |values| super::blocks::at_least(values, 0, &["KEPT"]),
    pins: super::invariance::products,
    cost: |values| (2.0 * values.product(&["M", "HEADS", "N", "K"]), 0.0),
    ..Recipe::FILE
};

fn interface(signature: &mut Signature, request: &Request) -> Result<()> {
    let format = Format::requested(request, "w")?;
    let (m, n, k) = (|| dynamic("M"), || fixed("N"), || fixed("K"));
    let mut tensors = vec![tensor("a", &[m(), k()], None)];
    if let Some((format, code)) = format.and_then(|format| Some((format, format.input()?))) {
        let is_set = request.settings.get("a_scale").is_some_and(|text| text.eq_ignore_ascii_case("true"));
        if is_set || request.tensor("a_scale").is_some() {
            tensors[0].elem = ElemRef::Fixed(code);
        } else if let Some(a) = request.tensor("a").filter(|a| a.elem == code) {
            return Err(Error::Input(format!("tensor `a_scale` is missing, and `a` is {a}, which needs it")));
        }
        tensors.push(optional(tensor("a_scale", &[m(), format.scale_columns(k())], Some(F32))));
    }
    tensors.extend(formats::weights(format, "w", &[], n(), k()));
    tensors
        .extend(format.filter(|it| it.has_second_scale()).map(|_| tensor("w_scale_2", &[Size::Fixed(1)], Some(F32))));
    tensors.push(optional(tensor("bias", &[n()], None)));
    tensors.push(TensorParam { mutable: true, elem: ElemRef::Param("Out".into()), ..tensor("out", &[m(), n()], None) });
    signature.tensors = tensors;
    formats::declare(signature, format);
    Ok(())
}
