//! An op's signature, and how settings and tensors bind the names in it.

use crate::library::cache::{CacheFormat, KV_FORMAT};
use crate::library::formats::{FORMAT, QUANTIZED};
use crate::library::invariance;
use crate::recipe::{Recipe, Request};
use crate::values::Values;
use crate::{Error, Result, TensorSpec};
use std::collections::BTreeMap;
use std::path::Path;
use tilewright_dsl::{Constant, ElemRef, Signature, Size, TensorParam};
use tilewright_ir::Elem;
use tilewright_jit::Source;

/// The type of the library's activations. `format` sets it, unless weights are quantised; then `dtype` does.
const TYPE: &str = "T";
const TYPES: [Elem; 2] = [Elem::Bf16, Elem::F16];
/// The type of a norm's weights.
pub const NORM: &str = "Norm";

/// The library's constants that a table's key leaves out when they have their defaults.
const SELDOM_SET: &[&str] = &[
    "ACTIVATIONS",
    "BATCH_INVARIANT",
    "CAUSAL",
    "FNUZ",
    "HEAD_MAJOR",
    "JOINED",
    "NORMALIZE",
    "NORM_OVER",
    "NORM_VALUES",
    "PAGE_PITCH",
    "Q8KV4",
    "SHARED_EXPERTS",
    "SOFT_CAP",
    "SPARE",
    "WINDOW",
];

/// An op before it has sizes.
pub struct Interface {
    pub recipe: &'static Recipe,
    pub source: Source,
    pub kernels: Vec<Signature>,
    /// The union of the kernels' signatures, under the op's name.
    pub signature: Signature,
    /// The dimension that counts tokens: the first dynamic one of its tensors.
    pub tokens: Option<String>,
    /// The tensors that a caller must give.
    required: Vec<String>,
}

impl Interface {
    pub fn new(recipe: &'static Recipe, source: Source, request: &Request) -> Result<Interface> {
        let module = source.module();
        let (name, kernels) = if recipe.is_library() {
            let kernels = recipe.kernels.iter().map(|name| Ok(module.signature(name)?.clone()));
            (recipe.name.into(), kernels.collect::<Result<_>>()?)
        } else {
            let path = Path::new(module.file_name());
            (path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned(), module.kernels().to_vec())
        };
        let mut signature = union(name, &kernels);
        (recipe.interface)(&mut signature, request)?;
        if recipe.is_library() {
            invariance::declare(&mut signature);
        }

        let is_read_first = |tensor: &&TensorParam| !tensor.mutable || recipe.updated.contains(&tensor.name.as_str());
        let required =
            signature.tensors.iter().filter(is_read_first).filter(|it| request.has_all_inputs && !it.optional);
        let required = required.map(|tensor| tensor.name.clone()).collect();
        for tensor in &mut signature.tensors {
            tensor.mutable |= kernels.iter().filter_map(|kernel| kernel.tensor(&tensor.name)).any(|it| it.mutable);
        }
        let dims = signature.tensors.iter().flat_map(|tensor| &tensor.dims);
        let tokens = dims.flat_map(Size::dynamic_dims).next().cloned();
        Ok(Interface { recipe, source, kernels, signature, tokens, required })
    }

    /// The key of `--set` for a name of the source.
    pub fn key_of(&self, name: &str) -> String {
        match self.recipe.keys.iter().find(|(_, own)| *own == name) {
            _ if !self.recipe.is_library() => name.to_owned(),
            _ if name == TYPE => if self.is_quantized() { "dtype" } else { "format" }.into(),
            Some((key, _)) => (*key).to_owned(),
            None => name.to_lowercase(),
        }
    }

    fn is_quantized(&self) -> bool {
        self.signature.consts.iter().any(|param| param.name == FORMAT)
    }

    /// All names that can be set. An optional tensor is set to `true` or `false`.
    fn names(&self) -> impl Iterator<Item = &str> {
        let optional = self.signature.tensors.iter().filter(|tensor| tensor.optional);
        self.signature.settable().chain(optional.map(|tensor| tensor.name.as_str()))
    }

    pub fn name_of(&self, key: &str) -> Option<&str> {
        let keyed = self.names().find(|name| self.key_of(name).eq_ignore_ascii_case(key));
        let named = || self.names().find(|name| name.eq_ignore_ascii_case(key));
        keyed.or_else(named).or(self.tokens.as_deref().filter(|_| key.eq_ignore_ascii_case("tokens")))
    }

    /// The values that the caller gives, which must agree with each other.
    pub fn given(&self, request: &Request) -> Result<Values> {
        let (op, mut values, mut keys) = (&self.signature.name, Values::default(), BTreeMap::new());
        for (key, text) in request.settings.iter() {
            let Some(name) = self.name_of(key) else {
                let keys = self.names().map(|name| self.key_of(name)).collect::<Vec<_>>().join(", ");
                return Err(Error::Input(format!("`{op}` has no setting `{key}`; its settings are [{keys}]")));
            };
            if let Some((other, _)) = keys.insert(name, (key, text)).filter(|(_, other)| *other != text) {
                return Err(Error::Input(format!("`{other}` and `{key}` are one setting, and have different values")));
            }
            self.set(&mut values, name, text).map_err(|error| error.within(format!("--set {key}={text}")))?;
        }
        if let Some(tensors) = request.tensors {
            for (name, size) in (self.recipe.deduce)(request) {
                values.0.bindings.constants.entry(name.into()).or_insert(size.into());
            }
            let axes = || tensors.iter().filter_map(|given| self.signature.tensor(&given.name)).flat_map(|it| &it.dims);
            for (name, other) in self.recipe.alike {
                if !axes().any(|size| matches!(size, Size::Static(own) if own == name)) {
                    values.set_alike(name, other);
                }
            }
            self.learn(&mut values, tensors)?;
            self.learn_format(&mut values.0.bindings.types);
            for tensor in self.signature.tensors.iter().filter(|tensor| tensor.optional) {
                let is_given = tensors.iter().any(|given| given.name == tensor.name);
                if let Some((key, text)) = keys.get(&*tensor.name).filter(|(_, text)| flag(text) != Some(is_given))
                    && (is_given || (request.has_all_inputs && !tensor.mutable))
                {
                    let is = if is_given { "is" } else { "is not" };
                    return Err(Error::Input(format!("`{key}` is set to {text}, but that tensor {is} given")));
                }
            }
        }
        Ok(values)
    }

    pub fn set(&self, values: &mut Values, name: &str, text: &str) -> Result<()> {
        let is_type = self.recipe.is_library() && self.signature.types.iter().any(|param| param.name == name);
        if self.signature.tensor(name).is_some_and(|tensor| tensor.optional) {
            if flag(text).ok_or_else(|| Error::Input("it should be `true` or `false`".into()))? {
                values.0.bindings.present.insert(name.to_owned());
            }
        } else if is_type && name == TYPE && !TYPES.iter().any(|elem| elem.name().eq_ignore_ascii_case(text)) {
            let has_weights = !self.is_quantized() && self.kernels.iter().any(|kernel| kernel.name == "quantize");
            let quantized = QUANTIZED.iter().filter(|_| has_weights).map(|format| format.name);
            let known = TYPES.map(Elem::name).into_iter().chain(quantized).collect::<Vec<_>>().join(", ");
            let key = self.key_of(name);
            return Err(Error::Input(format!("the {key} `{text}` is not supported; it should be one of {known}")));
        } else if !(is_type && text.eq_ignore_ascii_case("same")) {
            self.signature.set(&mut values.0, name, text)?;
        }
        Ok(())
    }

    fn learn(&self, values: &mut Values, tensors: &[TensorSpec]) -> Result<()> {
        let op = &self.signature.name;
        for given in tensors {
            let Some(param) = self.signature.tensor(&given.name) else {
                let names = self.signature.tensors.iter().map(|tensor| &*tensor.name).collect::<Vec<_>>().join(", ");
                return Err(Error::Input(format!("`{op}` takes no tensor `{}`; its tensors are {names}", given.name)));
            };
            if let ElemRef::Param(name) = &param.elem
                && let Some(types) = self.types_of(name).filter(|types| !types.contains(&given.elem))
            {
                return Err(Error::Input(format!(
                    "tensor `{}` is {given}, but should be {}",
                    given.name,
                    either(types)
                )));
            }
        }
        let mut required = self.required.iter().filter_map(|name| self.signature.tensor(name));
        if let Some(missing) = required.find(|param| tensors.iter().all(|given| given.name != param.name)) {
            return Err(Error::Input(format!("tensor `{}` is missing: `{op}` takes `{missing}`", missing.name)));
        }
        // Go in the signature's order, so that of two tensors that disagree the later one is blamed.
        let ordered = self.signature.tensors.iter().filter_map(|param| tensors.iter().find(|it| it.name == param.name));
        infer(&self.signature, values, ordered)
    }

    /// In an op with a norm's weights, it may be that no input has the type of activations. Any of 16 bits then gives it.
    fn learn_format(&self, types: &mut BTreeMap<String, Elem>) {
        let narrow = types.values().copied().find(|elem| TYPES.contains(elem));
        if let Some(elem) = narrow.filter(|_| self.types_of(NORM).is_some()) {
            types.entry(TYPE.into()).or_insert(elem);
        }
    }

    /// The types that a type parameter of the library may have, if they do not depend on its format.
    fn types_of(&self, name: &str) -> Option<&'static [Elem]> {
        let own = self.recipe.input_types.iter().find(|(own, _)| *own == name).map(|(_, types)| *types);
        own.or((self.recipe.is_library() && name == TYPE).then_some(&TYPES))
    }

    /// Checks a library op's types. Those that its recipe does not list are its format, or `f32`.
    pub fn check_types(&self, types: &BTreeMap<String, Elem>) -> Result<()> {
        let Some(&format) = types.get(TYPE).filter(|_| self.recipe.is_library()) else { return Ok(()) };
        let usual = [format, Elem::F32];
        types.iter().try_for_each(|(name, elem)| match self.types_of(name).unwrap_or(&usual) {
            allowed if allowed.contains(elem) => Ok(()),
            allowed => {
                Err(Error::Input(format!("`{}` is {elem}, but should be {}", self.key_of(name), either(allowed))))
            }
        })
    }

    /// Whether a type is omitted from a table's key.
    pub fn is_implied(&self, name: &str, types: &BTreeMap<String, Elem>) -> bool {
        let implied = if name == TYPE { Some(&TYPES[0]).filter(|_| self.is_quantized()) } else { types.get(TYPE) };
        let is_of_input = self.recipe.input_types.iter().any(|(own, _)| *own == name);
        is_of_input || (self.recipe.is_library() && types.get(name) == implied)
    }

    /// Whether a constant is omitted from a table's key.
    pub fn is_usual(&self, name: &str, value: &Constant) -> bool {
        let is_default = self.signature.consts.iter().any(|it| it.name == name && it.default.as_ref() == Some(value));
        let is_plain_cache = name == KV_FORMAT && *value == CacheFormat::Auto.name().into();
        self.recipe.is_library() && (SELDOM_SET.contains(&name) && is_default || is_plain_cache)
    }
}

/// Infers values from those `tensors` that the signature has, and checks them against it.
pub fn infer<'a>(
    signature: &Signature,
    values: &mut Values,
    tensors: impl Iterator<Item = &'a TensorSpec>,
) -> Result<()> {
    let own = tensors.filter(|tensor| signature.tensor(&tensor.name).is_some());
    let own: Vec<_> = own.map(|tensor| (tensor.name.as_str(), tensor.elem, tensor.shape.as_slice())).collect();
    Ok(signature.infer(&mut values.0, &own)?)
}

fn either(types: &[Elem]) -> String {
    Vec::from_iter(types.iter().map(|elem| elem.name())).join(" or ")
}

fn flag(text: &str) -> Option<bool> {
    text.to_ascii_lowercase().parse().ok()
}

/// Merges the kernels' signatures. Each name keeps its first declaration.
fn union(name: String, kernels: &[Signature]) -> Signature {
    fn add<T: Clone>(all: &mut Vec<T>, more: &[T], name: fn(&T) -> &String) {
        let new: Vec<_> = more.iter().filter(|item| all.iter().all(|old| name(old) != name(item))).cloned().collect();
        all.extend(new);
    }
    let mut all = Signature { name, ..Signature::default() };
    for kernel in kernels {
        add(&mut all.tensors, &kernel.tensors, |it| &it.name);
        add(&mut all.scalars, &kernel.scalars, |it| &it.name);
        add(&mut all.dynamic_dims, &kernel.dynamic_dims, |it| it);
        add(&mut all.static_dims, &kernel.static_dims, |it| it);
        add(&mut all.consts, &kernel.consts, |it| &it.name);
        add(&mut all.types, &kernel.types, |it| &it.name);
        add(&mut all.tuning, &kernel.tuning, |it| &it.name);
    }
    // A tensor is optional for the op only if it is optional in every kernel that has it.
    for tensor in &mut all.tensors {
        tensor.optional = kernels.iter().filter_map(|kernel| kernel.tensor(&tensor.name)).all(|it| it.optional);
    }
    all
}
