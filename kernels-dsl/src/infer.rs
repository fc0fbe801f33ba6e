//! Infers a kernel's parameters from a caller's tensors and `name=value` settings, and tensor shapes from those.

use crate::diagnostic::{Result, quoted};
use crate::{Bindings, Call, ConstParam, Constant, Diagnostic, ElemRef, Signature, Size, TensorParam};
use std::collections::BTreeMap;
use tilewright_ir::{Elem, MAX_DIM, Scalar};

impl Signature {
    /// Sets a dimension, `const`, type or scalar from text, by its name in any letter case.
    pub fn set(&self, call: &mut Call, name: &str, text: &str) -> Result<()> {
        let Some(name) = self.settable().find(|own| own.eq_ignore_ascii_case(name.trim())) else {
            let (kernel, names) = (&self.name, quoted(self.settable(), "and"));
            return Err(Diagnostic::new(format!(
                "kernel `{kernel}` has nothing to set named `{name}`; it has {names}"
            )));
        };
        let (name, text) = (name.to_owned(), text.trim());
        if self.types.iter().any(|param| param.name == name) {
            let elem = Elem::ALL.into_iter().find(|elem| elem.name().eq_ignore_ascii_case(text));
            let elem = elem.ok_or_else(|| mismatch(&name, &quoted(Elem::ALL, "or"), text))?;
            call.bindings.types.insert(name, elem);
        } else if let Some(param) = self.scalars.iter().find(|param| param.name == name) {
            let wanted = if param.elem.is_float() {
                "a number".to_owned()
            } else {
                format!("a {}-bit integer", 8 * param.elem.bytes())
            };
            let value = Scalar::parse(param.elem, text).ok_or_else(|| mismatch(&name, &wanted, text))?;
            call.args.insert(name, value);
        } else if let Some(param) = self.consts.iter().find(|param| param.name == name) {
            let value = if param.choices.is_empty() { literal(text) } else { text.into() };
            call.bindings.constants.insert(name, param.accept(&value)?);
        } else {
            let size = dimension(&name, &literal(text))?;
            self.set_dim(call, &name, size);
        }
        Ok(())
    }

    /// Infers dimensions, types and the presence of optional tensors from tensors, given by name, element type and
    /// shape. They must agree with each other and with `call`. Any tensor may be omitted.
    pub fn infer(&self, call: &mut Call, tensors: &[(&str, Elem, &[usize])]) -> Result<()> {
        let mut origins = BTreeMap::new();
        for &(name, elem, shape) in tensors {
            self.learn(call, self.tensor_named(name)?, elem, shape, &mut origins)?;
        }
        for &(name, _, shape) in tensors {
            let mut dims = self.tensor_named(name)?.dims.iter().zip(shape);
            dims.try_for_each(|(size, &found)| self.solve(call, size, found as i64))?;
        }
        // Check computed sizes in a later pass, because any tensor may be the one that binds their names.
        for &(name, elem, shape) in tensors {
            let param = self.tensor_named(name)?;
            let wrong = |problem: String| {
                Diagnostic::new(format!("tensor `{name}` is {shape:?} {elem}, but {problem}")).help(self.wants(param))
            };
            let origin = |name: &String| origins.get(name).map_or("as set".into(), |from| format!("from `{from}`"));
            let expected = self.elem(&call.bindings, &param.elem)?;
            if elem != expected {
                return Err(wrong(match &param.elem {
                    ElemRef::Fixed(_) => format!("its type should be {expected}"),
                    ElemRef::Param(ty) => format!("its type should be {ty} = {expected} ({})", origin(ty)),
                }));
            }
            for (axis, (size, &found)) in param.dims.iter().zip(shape).enumerate() {
                let expected = self.size(call, size)?;
                if expected as usize != found {
                    return Err(wrong(match size {
                        Size::Fixed(_) => format!("its axis {axis} should be {expected}"),
                        Size::Dynamic(dim) | Size::Static(dim) => {
                            format!("its axis {axis} should be {dim} = {expected} ({})", origin(dim))
                        }
                        _ => format!("its axis {axis} should be {size} = {expected}"),
                    }));
                }
            }
        }
        Ok(())
    }

    /// The element type and shape that a tensor has in `call`.
    pub fn tensor_type(&self, call: &Call, name: &str) -> Result<(Elem, Vec<usize>)> {
        let param = self.tensor_named(name)?;
        let shape = param.dims.iter().map(|size| Ok(self.size(call, size)? as usize)).collect::<Result<_>>();
        let shape = shape.map_err(|error| error.help(self.wants(param)))?;
        Ok((self.elem(&call.bindings, &param.elem)?, shape))
    }

    /// A canonical form of `bindings` for use as a key: defaults are filled in, and names that this kernel ignores are
    /// removed.
    pub fn resolve(&self, bindings: &Bindings) -> Result<Bindings> {
        let mut resolved = Bindings::default();
        for name in self.static_dims.iter().chain(self.consts.iter().map(|param| &param.name)) {
            resolved.constants.extend(self.constant(bindings, name)?.map(|value| (name.clone(), value)));
        }
        for param in &self.types {
            resolved.types.insert(param.name.clone(), self.elem(bindings, &ElemRef::Param(param.name.clone()))?);
        }
        let optional = |name: &&String| self.tensor(name).is_some_and(|tensor| tensor.optional);
        resolved.present = bindings.present.iter().filter(optional).cloned().collect();
        Ok(resolved)
    }

    /// Binds the still unbound names in a tensor's declaration, and records that this tensor gave them.
    fn learn<'s>(
        &self,
        call: &mut Call,
        param: &'s TensorParam,
        elem: Elem,
        shape: &[usize],
        origins: &mut BTreeMap<&'s String, &'s str>,
    ) -> Result<()> {
        let name = param.name.as_str();
        if shape.len() != param.dims.len() {
            let message = format!("tensor `{name}` is {shape:?} {elem}, but its rank should be {}", param.dims.len());
            return Err(Diagnostic::new(message).help(self.wants(param)));
        }
        for (axis, (size, &found)) in param.dims.iter().zip(shape).enumerate() {
            if found > MAX_DIM as usize {
                let message = format!("axis {axis} of tensor `{name}` is {found} long; the limit is {MAX_DIM}");
                return Err(Diagnostic::new(message));
            }
            if let Size::Dynamic(dim) | Size::Static(dim) = size
                && !call.args.contains_key(dim)
                && !call.bindings.constants.contains_key(dim)
            {
                self.set_dim(call, dim, found as u32);
                origins.insert(dim, name);
            }
        }
        if let ElemRef::Param(ty) = &param.elem
            && !call.bindings.types.contains_key(ty)
        {
            call.bindings.types.insert(ty.clone(), elem);
            origins.insert(ty, name);
        }
        if param.optional {
            call.bindings.present.insert(name.to_owned());
        }
        Ok(())
    }

    fn set_dim(&self, call: &mut Call, name: &String, size: u32) {
        if self.dynamic_dims.contains(name) {
            call.args.insert(name.clone(), size.cast_signed().into());
        } else {
            call.bindings.constants.insert(name.clone(), size.into());
        }
    }

    fn tensor_named(&self, name: &str) -> Result<&TensorParam> {
        self.tensor(name).ok_or_else(|| {
            let names = quoted(self.tensors.iter().map(|tensor| &tensor.name), "and");
            Diagnostic::new(format!("kernel `{}` has no tensor `{name}`; it has {names}", self.name))
        })
    }

    fn wants(&self, param: &TensorParam) -> String {
        format!("kernel `{}` takes `{param}`", self.name)
    }

    /// The value of a static dimension or a `const`, if it has one.
    pub(crate) fn constant(&self, bindings: &Bindings, name: &str) -> Result<Option<Constant>> {
        match (self.consts.iter().find(|param| param.name == name), bindings.constants.get(name)) {
            (Some(param), Some(value)) => param.accept(value).map(Some),
            (Some(param), None) => Ok(param.default.clone()),
            (None, value) => value.map(|value| Ok(dimension(name, value)?.into())).transpose(),
        }
    }

    pub(crate) fn elem<'s>(&'s self, bindings: &Bindings, mut elem: &'s ElemRef) -> Result<Elem> {
        // The checker has made sure that defaults form no cycle.
        loop {
            let name = match elem {
                ElemRef::Fixed(elem) => return Ok(*elem),
                ElemRef::Param(name) => name,
            };
            elem = match (bindings.types.get(name), self.types.iter().find(|param| param.name == *name)) {
                (Some(elem), _) => return Ok(*elem),
                (None, Some(param)) => &param.default,
                (None, None) => return Err(self.unset(name)),
            };
        }
    }

    /// Binds the one `dyn` dimension of a size that has no value yet, if sums and products alone lead from it to `found`.
    fn solve(&self, call: &mut Call, size: &Size, found: i64) -> Result<()> {
        let is_open = |size: &Size| size.dynamic_dims().iter().any(|name| !call.args.contains_key(*name));
        let (op, sizes) = match size {
            Size::Dynamic(name) if is_open(size) => {
                return dimension(name, &Constant::Int(found)).map(|size| self.set_dim(call, name, size));
            }
            Size::Binary(op, sizes) if is_open(&sizes[0]) != is_open(&sizes[1]) => (op, sizes),
            _ => return Ok(()),
        };
        let open = usize::from(is_open(&sizes[1]));
        let known = i64::from(self.evaluate(call, &sizes[1 - open])?);
        let rest = match op {
            '+' => found - known,
            '-' if open == 0 => found + known,
            '-' => known - found,
            '*' if known != 0 => found / known,
            _ => return Ok(()),
        };
        self.solve(call, &sizes[open], rest)
    }

    pub(crate) fn size(&self, call: &Call, size: &Size) -> Result<u32> {
        let value = self.evaluate(call, size)?;
        u32::try_from(value)
            .ok()
            .filter(|&value| value <= MAX_DIM)
            .map_or_else(|| dimension(&size.to_string(), &value.into()), Ok)
    }

    /// Evaluates a size as the kernel's code would, except that an overflow or a divisor below 1 is an error.
    fn evaluate(&self, call: &Call, size: &Size) -> Result<i32> {
        let operands = match size {
            Size::Fixed(size) => return Ok(size.cast_signed()),
            Size::Dynamic(name) => return call.args.get(name).map(|it| it.to_i32()).ok_or_else(|| self.unset(name)),
            Size::Static(name) => {
                return match self.constant(&call.bindings, name)? {
                    Some(Constant::Int(value)) => Ok(value as i32),
                    _ => Err(self.unset(name)),
                };
            }
            Size::Binary(_, operands) | Size::Cdiv(operands) => operands,
        };
        let (a, b) = (self.evaluate(call, &operands[0])?, self.evaluate(call, &operands[1])?);
        let value = match size {
            Size::Binary('+', _) => a.checked_add(b),
            Size::Binary('-', _) => a.checked_sub(b),
            Size::Binary('*', _) => a.checked_mul(b),
            _ if b < 1 => return Err(Diagnostic::new(format!("the size `{size}` divides by {b}"))),
            Size::Binary('/', _) => Some(a.div_euclid(b)),
            Size::Binary(..) => Some(a.rem_euclid(b)),
            _ => a.checked_add(b - 1).map(|sum| sum.div_euclid(b)),
        };
        value.ok_or_else(|| Diagnostic::new(format!("the size `{size}` overflows 32 bits")))
    }

    pub(crate) fn unset(&self, name: &str) -> Diagnostic {
        Diagnostic::new(format!("kernel `{}` needs a value for `{name}`", self.name))
    }
}

impl ConstParam {
    /// Converts `value` to this parameter's type.
    fn accept(&self, value: &Constant) -> Result<Constant> {
        let wrong = |expected: &str| Err(mismatch(&self.name, expected, &value.to_string()));
        match (self.default.as_ref().unwrap_or(&Constant::Int(0)), value) {
            (Constant::Int(_), Constant::Int(int)) if i32::try_from(*int).is_ok() => Ok(value.clone()),
            (Constant::Int(_), _) => wrong("a 32-bit integer"),
            (Constant::Float(_), Constant::Int(int)) => Ok((*int as f32).into()),
            (Constant::Float(_), Constant::Float(_)) | (Constant::Bool(_), Constant::Bool(_)) => Ok(value.clone()),
            (Constant::Float(_), _) => wrong("a number"),
            (Constant::Bool(_), _) => wrong("`true` or `false`"),
            (Constant::Text(_), _) => {
                match self.choices.iter().find(|choice| choice.eq_ignore_ascii_case(&value.to_string())) {
                    Some(choice) => Ok(choice.as_str().into()),
                    None => wrong(&quoted(&self.choices, "or")),
                }
            }
        }
    }
}

fn literal(text: &str) -> Constant {
    let int = text.parse().ok().map(Constant::Int);
    let float = || text.parse::<f32>().ok().map(Constant::from);
    let flag = || text.to_ascii_lowercase().parse::<bool>().ok().map(Constant::from);
    int.or_else(float).or_else(flag).unwrap_or_else(|| text.into())
}

fn dimension(name: &str, value: &Constant) -> Result<u32> {
    match value {
        Constant::Int(size) if (0..=MAX_DIM.into()).contains(size) => Ok(*size as u32),
        _ => Err(mismatch(name, &format!("a size from 0 to {MAX_DIM}"), &value.to_string())),
    }
}

fn mismatch(name: &str, expected: &str, found: &str) -> Diagnostic {
    Diagnostic::new(format!("`{name}` should be {expected}, but is `{found}`"))
}
