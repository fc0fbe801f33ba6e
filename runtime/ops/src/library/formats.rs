//! The quantised formats of weights: how each is recognised, the tensors that it has, and the parameters that it
//! gives `formats.tile`.

use crate::recipe::{Arrangement, Request};
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::{ConstParam, Constant, ElemRef, Signature, Size, TensorParam};
use tilewright_ir::Elem::{self, Bf16, E4m3, F32, U8};
use tilewright_jit::Hardware;
use tilewright_passes::{Gpu, Numbers};

/// The constant that names an op's format, if it is one of these.
pub const FORMAT: &str = "FORMAT";

pub struct Format {
    pub name: &'static str,
    code: Elem,
    /// Weights in one element of `code`.
    pub pack: u32,
    scale: Elem,
    /// The scale block: the rows and columns of weights that share a scale.
    block: [u32; 2],
}

pub const QUANTIZED: [Format; 4] = [
    Format { name: "fp8_block", code: E4m3, pack: 1, scale: F32, block: [128, 128] },
    Format { name: "mxfp4", code: U8, pack: 2, scale: U8, block: [1, 32] },
    Format { name: "mxfp8", code: E4m3, pack: 1, scale: U8, block: [1, 32] },
    Format { name: "nvfp4", code: U8, pack: 2, scale: E4m3, block: [1, 16] },
];

impl Format {
    fn named(name: &str) -> Option<&'static Format> {
        QUANTIZED.iter().find(|format| format.name.eq_ignore_ascii_case(name))
    }

    pub fn of(values: &Values) -> Option<&'static Format> {
        Format::named(&values.0.bindings.constants.get(FORMAT)?.to_string())
    }

    /// The format that is set, or else the one inferred from the tensor `weights` and its scales.
    pub fn requested(request: &Request, weights: &str) -> Result<Option<&'static Format>> {
        if let Some(name) = request.settings.get("format") {
            return Ok(Format::named(name));
        }
        let Some(given) = request.tensor(weights).filter(|it| [U8, E4m3].contains(&it.elem)) else { return Ok(None) };
        let (name, fitting) = (format!("{weights}_scale"), || QUANTIZED.iter().filter(|it| it.code == given.elem));
        let scales = request.tensor(&name);
        let found = fitting().find(|format| scales.is_some_and(|scales| scales.elem == format.scale));
        found.map(Some).ok_or_else(|| {
            let is = scales.map_or("missing".into(), ToString::to_string);
            let types = fitting().map(|it| format!("{} for {}", it.scale, it.name)).collect::<Vec<_>>().join(" or ");
            Error::Input(format!("tensor `{name}` is {is}, but `{weights}` is {given}, so it should be {types}"))
        })
    }

    /// Whether the matrix instructions take the codes directly, and so need FP8 activations too.
    pub fn has_fp8_inputs(&self) -> bool {
        self.scale == F32
    }

    /// Whether it also has a per-tensor scale.
    pub fn has_second_scale(&self) -> bool {
        self.scale == E4m3
    }

    /// The size of an axis of scales, for an axis of `columns` numbers.
    pub fn scale_columns(&self, columns: Size) -> Size {
        if self.has_fp8_inputs() { cdiv(columns, self.block[1]) } else { divided(columns, self.block[1]) }
    }
}

pub fn fixed(name: &str) -> Size {
    Size::Static(name.into())
}

pub fn dynamic(name: &str) -> Size {
    Size::Dynamic(name.into())
}

fn divided(size: Size, by: u32) -> Size {
    if by == 1 { size } else { Size::Binary('/', Box::new([size, Size::Fixed(by)])) }
}

fn cdiv(size: Size, by: u32) -> Size {
    if by == 1 { size } else { Size::Cdiv(Box::new([size, Size::Fixed(by)])) }
}

/// A required input. With no `elem` it has the op's own type.
pub fn tensor(name: &str, dims: &[Size], elem: Option<Elem>) -> TensorParam {
    let elem = elem.map_or(ElemRef::Param("T".into()), ElemRef::Fixed);
    TensorParam { name: name.into(), dims: dims.to_vec(), elem, mutable: false, optional: false }
}

pub fn optional(tensor: TensorParam) -> TensorParam {
    TensorParam { optional: true, ..tensor }
}

/// The tensors that hold matrices of `rows` by `columns` weights: codes, and any scales of blocks.
pub fn weights(format: Option<&Format>, name: &str, outer: &[Size], rows: Size, columns: Size) -> Vec<TensorParam> {
    let Some(format) = format else { return vec![tensor(name, &[outer, &[rows, columns]].concat(), None)] };
    let codes = [outer, &[rows.clone(), divided(columns.clone(), format.pack)]].concat();
    let scales = [outer, &[cdiv(rows, format.block[0]), format.scale_columns(columns)]].concat();
    vec![tensor(name, &codes, Some(format.code)), tensor(&format!("{name}_scale"), &scales, Some(format.scale))]
}

/// In the signature, replaces the parameters of `formats.tile` by the format's name, which determines them.
pub fn declare(signature: &mut Signature, format: Option<&Format>) {
    signature.types.retain(|param| !["Input", "InputScale", "Code", "Scale"].contains(&param.name.as_str()));
    signature.consts.retain(|param| {
        !["INTERLEAVED", "PACK", "INPUT_PACK", "SCALE_ROWS", "SCALE_COLUMNS"].contains(&param.name.as_str())
    });
    signature.consts.extend(format.map(|format| ConstParam {
        name: FORMAT.into(),
        default: Some(format.name.into()),
        choices: vec![format.name.into()],
    }));
}

/// The setting `activations`, if it asks for activations to be quantised to the weights' format.
fn native(values: &Values) -> Option<&Constant> {
    values.0.bindings.constants.get("ACTIVATIONS").filter(|&setting| *setting != Constant::from("given"))
}

pub fn is_native(values: &Values) -> bool {
    native(values).is_some()
}

/// Checks the format's constraints. `input` names the activations, and `depths` pairs each weight tensor with its K
/// dimension.
pub fn check(values: &Values, input: &str, depths: &[(&str, &str)]) -> Result<()> {
    let format = Format::of(values);
    if let Some(setting) = native(values).filter(|_| format.is_none_or(|format| format.scale != U8)) {
        return Err(Error::Input(format!("`activations={setting}` needs the format mxfp4 or mxfp8")));
    }
    let Some(&Format { name, block: [_, group], .. }) = format.filter(|it| !it.has_fp8_inputs()) else { return Ok(()) };
    if let Some(elem) = values.0.bindings.types.get("T").filter(|&&elem| elem != Bf16) {
        return Err(Error::Input(format!("tensor `{input}` is {elem}, but should be bf16 for {name}")));
    }
    match depths.iter().map(|(tensor, depth)| (tensor, values.size(depth))).find(|it| it.1 % u64::from(group) != 0) {
        Some((tensor, depth)) => Err(Error::Input(format!(
            "tensor `{tensor}` has rows of {depth} weights, but {name} needs a multiple of {group}"
        ))),
        None => Ok(()),
    }
}

/// Binds the kernels' format parameters, and skips the `quantize` kernel unless the tensor `input` needs it.
pub fn arrange(
    values: &mut Values,
    hardware: &Hardware,
    arrangement: &mut Arrangement,
    input: [&'static str; 2],
    weights: &[&str],
) {
    let (format, [input, input_scale]) = (Format::of(values), input);
    let has_fp8_inputs = format.is_some_and(Format::has_fp8_inputs);
    let for_mxfp4 = hardware.target.gpu().filter(|_| format.is_some_and(|it| it.code == U8 && it.scale == U8));
    let is_interleaved = for_mxfp4.is_some_and(Gpu::deals_pairs);
    let has_fp4_inputs = is_native(values) && for_mxfp4.is_some_and(|gpu| gpu.instruction(Numbers::Mxfp4).is_some());
    if is_native(values) || is_interleaved || (has_fp8_inputs && !values.0.bindings.present.contains(input_scale)) {
        arrangement.views.extend([("given", input), (input, "codes"), (input_scale, "scales")]);
    } else {
        arrangement.skipped.push("quantize");
    }
    let (Some(format), bindings) = (format, &mut values.0.bindings) else { return };
    let sizes = [("PACK", format.pack), ("SCALE_ROWS", format.block[0]), ("SCALE_COLUMNS", format.block[1])];
    bindings.constants.extend(sizes.map(|(name, size)| (name.into(), size.into())));
    bindings.constants.insert("INTERLEAVED".into(), is_interleaved.into());
    bindings.types.extend([("Code".into(), format.code), ("Scale".into(), format.scale)]);
    bindings.present.extend(weights.iter().map(|name| format!("{name}_scale")));
    if format.has_second_scale() {
        bindings.present.extend(weights.iter().map(|name| format!("{name}_scale_2")));
    }
    if has_fp4_inputs {
        bindings.constants.insert("INPUT_PACK".into(), format.pack.into());
    }
    if has_fp8_inputs || has_fp4_inputs {
        bindings.types.extend([("Input".into(), format.code), ("InputScale".into(), format.scale)]);
        bindings.present.extend([input_scale, "scales", "hidden_scale"].map(str::to_owned));
    }
}

/// Bytes per weight, including its share of a scale.
pub fn bytes_per_weight(values: &Values) -> f64 {
    Format::of(values).map_or(super::BYTES, |Format { pack, scale, block: [rows, columns], .. }| {
        1.0 / f64::from(*pack) + f64::from(scale.bytes()) / f64::from(rows * columns)
    })
}
