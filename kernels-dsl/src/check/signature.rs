//! Builds a kernel's signature from its parameter list and from what its body uses.

use super::globals::Globals;
use crate::ast::{Expr, ExprKind, File, Function, Meaning, ParamType};
use crate::diagnostic::{Loc, Result};
use crate::{Constant, Diagnostic, ElemRef, MAX_RANK, ScalarParam, Signature, Size};
use crate::{TensorParam, TuneParam, TypeParam};
use std::collections::{BTreeMap, BTreeSet};
use tilewright_ir::{Elem, MAX_DIM};

/// The most names and numbers in one size.
const MAX_TERMS: u32 = 32;

/// A signature with tensors and scalars alone.
pub fn parameters(kernel: &Function, types: &[ParamType], globals: &Globals) -> Result<Signature> {
    let mut signature = Signature { name: kernel.name.text.clone(), ..Signature::default() };
    for (name, &ParamType { optional, mutable, ref ty }) in kernel.params.iter().zip(types) {
        let name = name.text.clone();
        match (&ty.shape, globals.get(&ty.elem.ident.text)) {
            (Some(shape), _) if (1..=MAX_RANK).contains(&shape.len()) => {
                let dims = shape.iter().map(|expr| size(expr, globals, &mut 0)).collect::<Result<_>>()?;
                let elem = globals.tensor_elem(&ty.elem.ident)?;
                signature.tensors.push(TensorParam { name, dims, elem, mutable, optional });
            }
            (Some(_), _) => return Err(Diagnostic::at(ty.loc, format!("a tensor has 1 to {MAX_RANK} axes"))),
            (None, _) if optional || mutable => {
                let error = Diagnostic::at(ty.loc, "only a tensor can be `mut` or optional");
                return Err(error.help(format!("a tensor has a shape, as in `[1] {}`", ty.elem.ident.text)));
            }
            (None, Some(Meaning::Elem(elem @ (Elem::I32 | Elem::I64 | Elem::F32)))) => {
                signature.scalars.push(ScalarParam { name, elem });
            }
            (None, _) => {
                return Err(Diagnostic::at(ty.loc, "a scalar parameter is `i32`, `i64` or `f32`")
                    .translate(&ty.elem.ident.text));
            }
        }
    }
    Ok(signature)
}

/// Parses a size.
fn size(expr: &Expr, globals: &Globals, terms: &mut u32) -> Result<Size> {
    let refuse = |message: String| Err(Diagnostic::at(expr.loc, message));
    *terms += u32::from(matches!(expr.kind, ExprKind::Literal(_) | ExprKind::Name(_)));
    if *terms > MAX_TERMS {
        return refuse(format!("this size has more than {MAX_TERMS} terms"));
    }
    match &expr.kind {
        ExprKind::Literal(scalar) if scalar.elem == Elem::I32 && scalar.word() <= MAX_DIM => {
            Ok(Size::Fixed(scalar.word()))
        }
        ExprKind::Literal(_) | ExprKind::Pattern(_) => refuse(format!("a size is an integer from 0 to {MAX_DIM}")),
        ExprKind::Name(name) => match (&name.ident.text, globals.get(&name.ident.text)) {
            (name, Some(Meaning::StaticDim | Meaning::Const)) => Ok(Size::Static(name.clone())),
            (name, Some(Meaning::DynamicDim)) => Ok(Size::Dynamic(name.clone())),
            (name, Some(Meaning::Tuning)) => {
                refuse(format!("a tensor's size cannot depend on the tuning parameter `{name}`"))
            }
            (name, _) => refuse(format!("`{name}` is not a dimension")),
        },
        ExprKind::Chain(first, links) => {
            links.iter().try_fold(size(first, globals, terms)?, |left, (operator, right)| {
                let Some(symbol) = operator.symbol.chars().find(|&symbol| "+-*/%".contains(symbol)) else {
                    return Err(Diagnostic::at(operator.loc, "a size can use only `+ - * / %` and `cdiv`"));
                };
                Ok(Size::Binary(symbol, Box::new([left, size(right, globals, terms)?])))
            })
        }
        ExprKind::Call(call) if call.callee.ident.text == "cdiv" && call.args.len() == 2 => {
            let dividend = size(&call.args[0], globals, terms)?;
            Ok(Size::Cdiv(Box::new([dividend, size(&call.args[1], globals, terms)?])))
        }
        _ => refuse("a size is made of names, integers, `+ - * / %` and `cdiv(a, b)`".to_owned()),
    }
}

fn names_in(size: &Size, names: &mut Vec<String>) {
    match size {
        Size::Fixed(_) => {}
        Size::Dynamic(name) | Size::Static(name) => names.push(name.clone()),
        Size::Binary(_, sizes) | Size::Cdiv(sizes) => sizes.iter().for_each(|size| names_in(size, names)),
    }
}

/// Adds the file's parameters that the tensors mention, then those that are `used` by the body.
pub fn complete(
    mut signature: Signature,
    kernel: &Function,
    used: BTreeSet<String>,
    file: &File,
    globals: &Globals,
) -> Result<Signature> {
    let mut names = Vec::new();
    for tensor in &signature.tensors {
        tensor.dims.iter().for_each(|size| names_in(size, &mut names));
    }
    for (name, param) in &file.consts {
        if !matches!(param.default, None | Some(Constant::Int(_))) && names.contains(&name.text) {
            let error = Diagnostic::at(name.loc, format!("`{}` is a tensor's size, but not an integer", name.text));
            return Err(error.also(kernel.name.loc, "in this kernel"));
        }
    }
    names.extend(signature.tensors.iter().map(|tensor| tensor.elem.to_string()).chain(used));
    names.reverse();
    let mut seen = BTreeSet::new();
    while let Some(name) = names.pop() {
        match globals.get(&name).filter(|_| seen.insert(name.clone())) {
            Some(Meaning::DynamicDim) => signature.dynamic_dims.push(name),
            Some(Meaning::StaticDim) => signature.static_dims.push(name),
            Some(Meaning::Const) => {
                signature
                    .consts
                    .extend(file.consts.iter().map(|(_, param)| param).find(|param| param.name == name).cloned());
            }
            Some(Meaning::Tuning) => {
                let declared = file.tuning.iter().map(|(_, param)| param).find(|param| param.name == name);
                signature.tuning.push(declared.cloned().unwrap_or(TuneParam { name, candidates: Vec::new() }));
            }
            Some(Meaning::TypeParam) => {
                for (_, default) in file.types.iter().filter(|(own, _)| own.text == name) {
                    let default = globals.tensor_elem(default)?;
                    names.extend(matches!(default, ElemRef::Param(_)).then(|| default.to_string()));
                    signature.types.push(TypeParam { name: name.clone(), default });
                }
            }
            _ => {}
        }
    }
    let param = |name: &str| kernel.params.iter().find(|param| param.text == name).map(|param| param.loc);
    let place = |name: &str| param(name).or(globals.place(name));
    distinct(signature.settable(), kernel, place)?;
    distinct(signature.tuning.iter().map(|param| param.name.as_str()), kernel, place)?;
    Ok(signature)
}

/// Rejects names that differ only in letter case, because callers set them in any case.
fn distinct<'n>(
    names: impl Iterator<Item = &'n str>,
    kernel: &Function,
    place: impl Fn(&str) -> Option<Loc>,
) -> Result<()> {
    let mut seen = BTreeMap::new();
    for name in names {
        if let Some(other) = seen.insert(name.to_ascii_lowercase(), name) {
            let message = format!("kernel `{}` has two parameters named `{other}` and `{name}`", kernel.name.text);
            let error = Diagnostic::at(place(name).or(place(other)).unwrap_or(kernel.name.loc), message);
            return Err(error.help("callers set parameters by name in any letter case, so rename one"));
        }
    }
    Ok(())
}
