//! The quantised formats of weights: how each is recognised, the tensors that it has, and the parameters that it
//! gives `formats.tile` and `products.tile`.

use crate::recipe::{Arrangement, Request};
use crate::values::Values;
use crate::{Error, Result, TensorSpec};
use tilewright_dsl::{ConstParam, Constant, ElemRef, Signature, Size, TensorParam};
use tilewright_ir::Elem::{self, Bf16, E4m3, E4m3Fnuz, F16, F32, I8, U8};
use tilewright_jit::Hardware;
use tilewright_passes::{Gpu, Numbers};

/// The constant that names an op's format, if it is one of these.
pub const FORMAT: &str = "FORMAT";

/// The constant that gives the weights in a group of `int4`.
const GROUP: &str = "GROUP_SIZE";
const USUAL_GROUP: u32 = 128;
/// The constant that is 1 if the codes of an FP8 format are `e4m3fnuz`.
const FNUZ: &str = "FNUZ";
/// Sums of more products of `i8`s could overflow.
const LONGEST_INT8_ROW: u64 = (1 << 17) - 1;

pub struct Format {
    pub name: &'static str,
    code: Elem,
    /// Weights in one element of `code`.
    pub pack: u32,
    scaling: Scaling,
}

/// Which weights share a scale, and its type.
#[derive(Clone, Copy, PartialEq)]
enum Scaling {
    /// An `f32` for each block of 128 × 128.
    Blocks,
    /// An `f32` for each row.
    Rows,
    /// A byte of this type for each run of so many.
    Runs(Elem, u32),
    /// A T, and optionally a zero point, for each [`GROUP`].
    Groups,
}

const BLOCK: u32 = 128;

pub const QUANTIZED: [Format; 7] = [
    Format { name: "fp8_block", code: E4m3, pack: 1, scaling: Scaling::Blocks },
    Format { name: "mxfp4", code: U8, pack: 2, scaling: Scaling::Runs(U8, 32) },
    Format { name: "mxfp8", code: E4m3, pack: 1, scaling: Scaling::Runs(U8, 32) },
    Format { name: "nvfp4", code: U8, pack: 2, scaling: Scaling::Runs(E4m3, 16) },
    Format { name: "int4", code: U8, pack: 2, scaling: Scaling::Groups },
    Format { name: "int8", code: I8, pack: 1, scaling: Scaling::Rows },
    Format { name: "fp8_channel", code: E4m3, pack: 1, scaling: Scaling::Rows },
];

/// The FP8 formats with gfx942's codes.
const WITH_FNUZ: [Format; 2] = [
    Format { name: "fp8_block", code: E4m3Fnuz, pack: 1, scaling: Scaling::Blocks },
    Format { name: "fp8_channel", code: E4m3Fnuz, pack: 1, scaling: Scaling::Rows },
];

impl Format {
    fn named(name: &str, is_fnuz: bool) -> Option<&'static Format> {
        WITH_FNUZ.iter().filter(|_| is_fnuz).chain(&QUANTIZED).find(|format| format.name.eq_ignore_ascii_case(name))
    }

    pub fn of(values: &Values) -> Option<&'static Format> {
        Format::named(&values.0.bindings.constants.get(FORMAT)?.to_string(), values.get(FNUZ) == Some(1))
    }

    /// The format that is set, or else the one inferred from the tensor `weights` and its scales.
    pub fn requested(request: &Request, weights: &str) -> Result<Option<&'static Format>> {
        if let Some(name) = request.settings.get("format") {
            let has_fnuz_codes = || request.tensor(weights).is_some_and(|it| it.elem == E4m3Fnuz);
            return Ok(Format::named(name, request.settings.get("fnuz").map_or_else(has_fnuz_codes, |it| it == "1")));
        }
        let Some(given) = request.tensor(weights).filter(|it| [U8, I8, E4m3, E4m3Fnuz].contains(&it.elem)) else {
            return Ok(None);
        };
        let (name, fitting) =
            (format!("{weights}_scale"), || QUANTIZED.iter().chain(&WITH_FNUZ).filter(|it| it.code == given.elem));
        let scales = request.tensor(&name);
        // With one row, a scale for each row is also one for each block, if the row is one block long.
        let rows = |tensor: &TensorSpec| tensor.shape.iter().nth_back(1).copied();
        let is_by_rows = |scales: &TensorSpec| {
            let is_one_block = rows(given) <= Some(1) && given.shape.last() <= Some(&(BLOCK as usize));
            rows(scales) == rows(given) && scales.shape.last() == Some(&1) && !is_one_block
        };
        let suits = |format: &Format, scales: &TensorSpec| match format.scale() {
            Some(elem) => scales.elem == elem && !(format.scaling == Scaling::Blocks && is_by_rows(scales)),
            None => [Bf16, F16].contains(&scales.elem),
        };
        let found = fitting().find(|format| scales.is_some_and(|scales| suits(format, scales)));
        found.map(Some).ok_or_else(|| {
            let is = scales.map_or("missing".into(), ToString::to_string);
            let each = |it: &Format| format!("{} for {}", it.scale().map_or("16-bit floats", Elem::name), it.name);
            let types = fitting().map(each).collect::<Vec<_>>().join(" or ");
            Error::Input(format!("tensor `{name}` is {is}, but `{weights}` is {given}, so it should be {types}"))
        })
    }

    /// `None` for the op's own type.
    fn scale(&self) -> Option<Elem> {
        match self.scaling {
            Scaling::Blocks | Scaling::Rows => Some(F32),
            Scaling::Runs(elem, _) => Some(elem),
            Scaling::Groups => None,
        }
    }

    /// If the matrix instructions take the codes directly, the type that activations need too.
    pub fn input(&self) -> Option<Elem> {
        (self.scale() == Some(F32)).then_some(self.code)
    }

    /// Whether the matrix instructions take its codes as FP8.
    pub fn is_fp8(&self) -> bool {
        matches!(self.input(), Some(E4m3 | E4m3Fnuz))
    }

    /// Whether each row of weights, and of activations, has one scale.
    pub fn scales_rows(&self) -> bool {
        self.scaling == Scaling::Rows
    }

    /// Whether it also has a per-tensor scale.
    pub fn has_second_scale(&self) -> bool {
        self.scale() == Some(E4m3)
    }

    /// The size of an axis of scales, for an axis of `columns` numbers.
    pub fn scale_columns(&self, columns: Size) -> Size {
        match self.scaling {
            Scaling::Blocks => cdiv(columns, BLOCK),
            Scaling::Rows => Size::Fixed(1),
            Scaling::Runs(_, run) => divided(columns, run),
            Scaling::Groups => Size::Cdiv(Box::new([columns, fixed(GROUP)])),
        }
    }

    /// SCALE_ROWS and SCALE_COLUMNS. Where rows have one scale, the second is how often FP8 sums are promoted.
    fn block(&self, values: &Values) -> [u32; 2] {
        match self.scaling {
            Scaling::Blocks => [BLOCK; 2],
            Scaling::Rows => [1, BLOCK],
            Scaling::Runs(_, run) => [1, run],
            Scaling::Groups => [1, values.size(GROUP) as u32],
        }
    }
}

/// The constant that the tensor `weights` and its scales imply: the group of `int4`, or that FP8 codes are `e4m3fnuz`.
pub fn deduce(request: &Request, weights: &str) -> Option<(&'static str, usize)> {
    let format = Format::requested(request, weights).ok()??;
    if format.scaling != Scaling::Groups {
        return (format.code == E4m3Fnuz).then_some((FNUZ, 1));
    }
    let columns = |name: &str| request.tensor(name)?.shape.last().copied().filter(|&columns| columns > 0);
    Some((GROUP, (2 * columns(weights)?).div_ceil(columns(&format!("{weights}_scale"))?)))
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

/// The tensors that hold matrices of `rows` by `columns` weights: codes, and any scales and zero points.
pub fn weights(format: Option<&Format>, name: &str, outer: &[Size], rows: Size, columns: Size) -> Vec<TensorParam> {
    let Some(format) = format else { return vec![tensor(name, &[outer, &[rows, columns]].concat(), None)] };
    let codes = [outer, &[rows.clone(), divided(columns.clone(), format.pack)]].concat();
    let rows = if format.scaling == Scaling::Blocks { cdiv(rows, BLOCK) } else { rows };
    let scales = [outer, &[rows, format.scale_columns(columns)]].concat();
    let zeros =
        (format.scaling == Scaling::Groups).then(|| optional(tensor(&format!("{name}_zero"), &scales, Some(U8))));
    let always = [tensor(name, &codes, Some(format.code)), tensor(&format!("{name}_scale"), &scales, format.scale())];
    always.into_iter().chain(zeros).collect()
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
    let fnuz = ConstParam { name: FNUZ.into(), default: Some(0u32.into()), choices: Vec::new() };
    signature.consts.extend(format.filter(|it| it.is_fp8()).map(|_| fnuz));
    let group = format.filter(|format| format.scaling == Scaling::Groups);
    signature.consts.extend(group.map(|_| ConstParam {
        name: GROUP.into(),
        default: Some(USUAL_GROUP.into()),
        choices: Vec::new(),
    }));
}

/// The setting `activations`, if it asks for activations to be quantised to an MX format or to NVFP4.
fn native(values: &Values) -> Option<&Constant> {
    values.0.bindings.constants.get("ACTIVATIONS").filter(|&setting| *setting != Constant::from("given"))
}

pub fn is_native(values: &Values) -> bool {
    native(values).is_some()
}

/// Whether the activations have a scale for each row, which takes a kernel that sees the whole row.
pub fn scales_input_rows(values: &Values) -> bool {
    Format::of(values).is_some_and(|format| format.scales_rows() || (format.has_second_scale() && is_native(values)))
}

/// Fills in the format's defaults, and checks its constraints. `input` names the activations, and `depths` pairs each weight tensor with its K
/// dimension.
pub fn complete(values: &mut Values, input: &str, depths: &[(&str, &str)]) -> Result<()> {
    let format = Format::of(values);
    let is_plain = native(values) == Some(&Constant::from("native"));
    let suits = |format: &Format| format.scale() == Some(U8) || (is_plain && format.has_second_scale());
    if let Some(setting) = native(values).filter(|_| !format.is_some_and(suits)) {
        let formats = if is_plain { "mxfp4, mxfp8 or nvfp4" } else { "mxfp4 or mxfp8" };
        return Err(Error::Input(format!("`activations={setting}` needs the format {formats}")));
    }
    let Some(format @ Format { name, .. }) = format else { return Ok(()) };
    if let Some(other) = values.get(FNUZ).filter(|fnuz| ![0, 1].contains(fnuz)) {
        return Err(Error::Input(format!("`fnuz` is {other}, but should be 0 or 1")));
    } else if format.scaling == Scaling::Groups {
        values.set_default(GROUP, USUAL_GROUP.into())?;
    }
    let depths = || depths.iter().map(|(tensor, depth)| (tensor, values.size(depth)));
    if let Some((tensor, depth)) = depths().find(|it| format.code == I8 && it.1 > LONGEST_INT8_ROW) {
        return Err(Error::Input(format!(
            "tensor `{tensor}` has rows of {depth} weights, but int8 takes at most {LONGEST_INT8_ROW}"
        )));
    } else if format.input().is_some() {
        return Ok(());
    }
    if let Some(group) = values.get(GROUP).filter(|group| *group < 1 || group % 32 != 0) {
        return Err(Error::Input(format!("`group_size` is {group}, but should be a positive multiple of 32")));
    }
    if let Some(elem) = values.0.bindings.types.get("T").filter(|&&elem| elem != Bf16 && format.scale().is_some()) {
        return Err(Error::Input(format!("tensor `{input}` is {elem}, but should be bf16 for {name}")));
    }
    let [_, group] = format.block(values);
    match depths().find(|it| it.1 % u64::from(group) != 0) {
        Some((tensor, depth)) => Err(Error::Input(format!(
            "tensor `{tensor}` has rows of {depth} weights, but {name} needs a multiple of {group}"
        ))),
        None => Ok(()),
    }
}

/// The codes of the activations, if they are quantised to NVFP4, or to an MX format that a GPU multiplies as it is.
fn mx_input(values: &Values, format: &Format, gpu: Option<&Gpu>) -> Option<Elem> {
    let code = if *native(values)? == Constant::from("mxfp8") { E4m3 } else { format.code };
    let numbers = Numbers::Mx([code, format.code].map(|it| if it == U8 { 4 } else { 8 }));
    (format.has_second_scale() || gpu?.instruction(numbers).is_some()).then_some(code)
}

/// What the kernels call a tensor, the tensor of its scales, and their view of that where each row has one scale.
pub type Names = [&'static str; 3];

/// Binds the kernels' format parameters, and skips the kernels that quantise the tensor `input` unless it needs them.
pub fn arrange(
    values: &mut Values,
    hardware: &Hardware,
    arrangement: &mut Arrangement,
    input: Names,
    weights: &[Names],
) {
    let (format, [input, input_scale, input_row_scale]) = (Format::of(values), input);
    let (has_coded_inputs, scales_rows) =
        (format.and_then(Format::input).is_some(), format.is_some_and(Format::scales_rows));
    let packed = hardware.target.gpu().filter(|_| format.is_some_and(|it| it.code == U8));
    // Interleaving permutes runs of 32, and a row of NVFP4 may end inside one.
    let has_whole_runs = ["K", "H", "I"].iter().all(|depth| values.size(depth).is_multiple_of(32));
    let mx_input = format.and_then(|format| mx_input(values, format, hardware.target.gpu()));
    let is_interleaved = has_whole_runs && mx_input.is_none() && packed.is_some_and(Gpu::deals_pairs);
    let by_rows = scales_input_rows(values);
    let quantizes =
        is_native(values) || is_interleaved || (has_coded_inputs && !values.0.bindings.present.contains(input_scale));
    if quantizes {
        arrangement.views.extend([("given", input), (input, "codes"), (input_scale, "scales")]);
    }
    let skips = [("quantize", !quantizes || by_rows), ("quantize_rows", !quantizes || !by_rows)];
    arrangement.skipped.extend(skips.iter().filter(|(_, skips)| *skips).map(|(kernel, _)| kernel));
    let Some(format) = format else { return };
    let ([rows, columns], bindings) = (format.block(values), &mut values.0.bindings);
    let sizes = [("PACK", format.pack), ("SCALE_ROWS", rows), ("SCALE_COLUMNS", columns)];
    bindings.constants.extend(sizes.map(|(name, size)| (name.into(), size.into())));
    bindings.constants.insert("INTERLEAVED".into(), is_interleaved.into());
    let scale = format.scale().or(bindings.types.get("T").copied()).unwrap_or(Bf16);
    bindings.types.extend([("Code".into(), format.code), ("Scale".into(), scale)]);
    if let Some(code) = mx_input.or(format.input()) {
        bindings.constants.insert("INPUT_PACK".into(), if code == U8 { 2u32 } else { 1 }.into());
        bindings.types.extend([("Input".into(), code), ("InputScale".into(), scale)]);
    }
    if by_rows {
        arrangement.views.push((input_row_scale, if quantizes { "row_scales" } else { input_scale }));
        bindings.present.extend([input_row_scale, "activated", "hidden_row_scale"].map(str::to_owned));
    }
    if scales_rows {
        arrangement.views.extend(weights.iter().map(|&[_, scales, by_rows]| (by_rows, scales)));
        bindings.present.extend(weights.iter().map(|[.., by_rows]| by_rows.to_string()));
        bindings.present.remove(input_scale);
        return;
    }
    bindings.present.extend(weights.iter().map(|[_, scales, _]| scales.to_string()));
    if format.has_second_scale() {
        bindings.present.extend(weights.iter().map(|[name, ..]| format!("{name}_scale_2")));
    }
    if has_coded_inputs || mx_input.is_some() {
        bindings.present.extend([input_scale, "scales", "hidden_scale"].map(str::to_owned));
    }
}

/// Bytes per weight, including its share of a scale.
pub fn bytes_per_weight(values: &Values) -> f64 {
    Format::of(values).map_or(super::BYTES, |format| {
        let ([rows, columns], scale) = (format.block(values), format.scale().unwrap_or(Bf16));
        1.0 / f64::from(format.pack)
            + if format.scales_rows() { 0.0 } else { f64::from(scale.bytes()) / f64::from(rows * columns) }
    })
}
