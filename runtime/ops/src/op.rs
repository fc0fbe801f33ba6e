//! An op with all its sizes known.

use crate::interface::{Interface, infer};
use crate::library::cache::KV_FORMAT;
use crate::library::formats::FORMAT;
use crate::library::{RECIPES, invariance};
use crate::ready::Kernels;
use crate::recipe::{Arrangement, Recipe, Request};
use crate::values::Values;
use crate::{Error, HostTensors, Ready, Result, Settings, Storage, TensorSpec, fuse};
use rayon::prelude::{IntoParallelIterator, ParallelIterator};
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use tilewright_device::Tensor;
use tilewright_dsl::{Bindings, Signature};
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Freedom, Jit, KernelSpec, OpKey, Source, Work, bucket, bucket_part, bucket_parts};
use tilewright_passes::Schedule;

#[derive(Clone)]
pub struct Op(pub(crate) Arc<Instance>);

#[derive(Clone)]
pub(crate) struct Instance {
    pub interface: Arc<Interface>,
    /// The values that the caller gave, and the same with all defaults filled in.
    given: Values,
    pub values: Values,
    inputs: Vec<TensorSpec>,
    outputs: Vec<TensorSpec>,
    /// The tensors that are not dense, or not aligned.
    pub storage: BTreeMap<String, Storage>,
    /// For a user's file, the library op whose place it takes.
    pub replaced: Option<Op>,
}

impl Op {
    /// The library's ops.
    pub const NAMES: &[&str] = &{
        let (mut names, mut index) = ([""; RECIPES.len()], 0);
        while index < names.len() {
            names[index] = RECIPES[index].name;
            index += 1;
        }
        names
    };

    /// A library op or a `.tile` file, with its sizes from settings alone.
    pub fn new(name_or_path: &str, settings: &Settings) -> Result<Op> {
        Op::with(open(name_or_path)?, &Request { settings, tensors: None, has_all_inputs: false })
    }

    /// An op with sizes and types inferred from its tensors: all its inputs, and any of its outputs.
    pub fn infer(name_or_path: &str, settings: &Settings, tensors: &[TensorSpec]) -> Result<Op> {
        Op::with(open(name_or_path)?, &Request { settings, tensors: Some(tensors), has_all_inputs: true })
    }

    /// The same, except that a file may lack inputs, as for [`Op::from_some`].
    pub fn infer_some(name_or_path: &str, settings: &Settings, tensors: &[TensorSpec]) -> Result<Op> {
        let (recipe, source) = open(name_or_path)?;
        Op::with((recipe, source), &Request { settings, tensors: Some(tensors), has_all_inputs: recipe.is_library() })
    }

    /// As [`Op::infer`], from tensors on a device. It is compiled for their strides.
    pub fn of(name_or_path: &str, settings: &Settings, tensors: &[(&str, &Tensor)]) -> Result<Op> {
        let specs: Vec<_> = tensors.iter().map(|(name, it)| TensorSpec::new(name, it.elem(), it.shape())).collect();
        let placed = |op: Op, (name, tensor): &(&str, &Tensor)| op.with_storage(name, Storage::of(tensor));
        tensors.iter().try_fold(Op::infer(name_or_path, settings, &specs)?, placed)
    }

    /// An op from a user's source. It behaves like [`Op::infer`], or with no tensors like [`Op::new`].
    pub fn from_source(source: &Source, settings: &Settings, tensors: &[TensorSpec]) -> Result<Op> {
        let tensors = Some(tensors).filter(|it| !it.is_empty());
        Op::with((&Recipe::FILE, source.clone()), &Request { settings, tensors, has_all_inputs: true })
    }

    /// The same from only some of its inputs. The settings give the sizes and types that those do not.
    pub fn from_some(source: &Source, settings: &Settings, tensors: &[TensorSpec]) -> Result<Op> {
        Op::with((&Recipe::FILE, source.clone()), &Request { settings, tensors: Some(tensors), has_all_inputs: false })
    }

    /// The same op for another number of tokens, on dense tensors. A file with no dynamic dimension stays as it is.
    pub fn with_tokens(&self, tokens: u32) -> Result<Op> {
        if let Some(op) = self.with_replaced(|library| library.with_tokens(tokens)) {
            return op;
        }
        let (interface, mut given) = (&self.0.interface, self.0.given.clone());
        interface.tokens.iter().try_for_each(|name| given.set(name, tokens.into()))?;
        Op::complete(interface.clone(), given)
    }

    /// The same op with another value of an `i32` scalar, or of a library op's run-time size.
    pub fn with_argument(&self, name: &str, value: u32) -> Result<Op> {
        if let Some(op) = self.with_replaced(|library| library.with_argument(name, value)) {
            return op;
        }
        let mut given = self.0.given.clone();
        let keyed = self.0.interface.name_of(name).filter(|_| self.recipe().is_library());
        given.set(keyed.unwrap_or(name), value.into())?;
        Op::complete(self.0.interface.clone(), given)
    }

    /// The same op with each of its other dynamic dimensions changed.
    pub fn with_other_sizes(&self, size: impl Fn(u32) -> u32) -> Result<Op> {
        if let Some(library) = self.replaced() {
            return library.with_other_sizes(size)?.replaced_by(&self.0.interface.source);
        }
        let (interface, mut given) = (&self.0.interface, self.0.given.clone());
        for name in interface.signature.dynamic_dims.iter().filter(|&name| Some(name) != interface.tokens.as_ref()) {
            given.set(name, size(self.0.values.size(name) as u32).into())?;
        }
        Op::complete(interface.clone(), given)
    }

    fn with((recipe, source): (&'static Recipe, Source), request: &Request) -> Result<Op> {
        let interface = Interface::new(recipe, source, request)?;
        let given = interface.given(request)?;
        Op::complete(Arc::new(interface), given)
    }

    fn complete(interface: Arc<Interface>, given: Values) -> Result<Op> {
        let Interface { recipe, signature, kernels, tokens, .. } = &*interface;
        let mut values = given.clone();
        // A quantised format is fixed by the interface. If it was inferred from tensors, it is not among the values
        // yet.
        let formats =
            signature.consts.iter().filter(|it| recipe.is_library() && [FORMAT, KV_FORMAT].contains(&&*it.name));
        values
            .0
            .bindings
            .constants
            .extend(formats.filter_map(|param| Some((param.name.clone(), param.default.clone()?))));
        for (name, text) in recipe.defaults.iter().filter(|(name, _)| !given.has(name)) {
            interface.set(&mut values, name, text)?;
        }
        recipe.alike.iter().for_each(|(name, other)| values.set_alike(name, other));
        let demand = |values: &Values, names: &mut dyn Iterator<Item = &String>| {
            let missing: Vec<_> = names.filter(|name| !values.has(name)).map(|name| interface.key_of(name)).collect();
            let Some(first) = missing.first() else { return Ok(()) };
            let (op, missing) = (&signature.name, missing.join("`, `"));
            Err(Error::Input(format!("`{op}` needs a value for `{missing}`, as in --set {first}=64")))
        };
        if recipe.is_library() {
            let bare = signature.consts.iter().filter(|param| param.default.is_none()).map(|param| &param.name);
            let is_free = |name: &&String| recipe.alike.iter().all(|(own, _)| own != name);
            demand(&values, &mut tokens.iter().chain(&signature.static_dims).chain(bare).filter(is_free))?;
        }
        (recipe.complete)(&mut values)?;

        let mut tensors: Vec<(TensorSpec, bool)> = Vec::new();
        for param in &signature.tensors {
            if !param.optional || values.0.bindings.present.contains(&param.name) {
                let (elem, shape) = signature.tensor_type(&values.0, &param.name)?;
                tensors.push((TensorSpec::new(&param.name, elem, &shape).checked()?, param.mutable));
            }
        }
        // Each of a file's kernels declares the shared tensors itself, and may use its own names for their sizes.
        if !recipe.is_library() {
            kernels.iter().try_for_each(|kernel| infer(kernel, &mut values, tensors.iter().map(|(spec, _)| spec)))?;
            demand(&values, &mut signature.static_dims.iter())?;
        }
        values.0.bindings = signature.resolve(&values.0.bindings)?;
        interface.check_types(&values.0.bindings.types)?;
        let [inputs, outputs] =
            [false, true].map(|mutable| tensors.iter().filter(|it| it.1 == mutable).map(|it| it.0.clone()).collect());
        Ok(Op(Arc::new(Instance {
            interface,
            given,
            values,
            inputs,
            outputs,
            storage: BTreeMap::new(),
            replaced: None,
        })))
    }

    /// A library op's name, or a file's.
    pub fn name(&self) -> &str {
        &self.0.interface.signature.name
    }

    /// The user's file, unless this is a library op.
    pub fn source(&self) -> Option<&Source> {
        Some(&self.0.interface.source).filter(|_| !self.recipe().is_library())
    }

    /// The first dynamic dimension of its tensors, or 1 if they have none. A file that replaces an op has that op's.
    pub fn tokens(&self) -> u32 {
        let Instance { interface, values, .. } = &*self.definition().0;
        interface.tokens.as_ref().map_or(1, |name| values.size(name) as u32)
    }

    /// Its key in a tuning table: all compile-time values, and for a file the buckets of its other dynamic dimensions.
    /// A file that replaces an op has that op's key instead of those.
    pub fn key(&self) -> OpKey {
        let Instance { interface, values, .. } = &*self.0;
        let (bindings, in_place_of) = (&values.0.bindings, OpKey::IN_PLACE_OF.to_owned());
        let constants = bindings.constants.iter().filter(|(name, value)| !interface.is_usual(name, value));
        let is_alike = |name: &str| {
            interface.recipe.alike.iter().any(|&(own, other)| own == name && values.get(own) == values.get(other))
        };
        let constants = constants.filter(|(name, _)| !is_alike(name));
        let mut shape: BTreeMap<_, _> = constants.map(|(name, it)| (name, it.to_string())).collect();
        let types = bindings.types.iter().filter(|(name, _)| !interface.is_implied(name, &bindings.types));
        shape.extend(types.map(|(name, elem)| (name, elem.to_string())));
        shape.extend(bindings.present.iter().map(|name| (name, true.to_string())));
        let mut op = self.name().to_owned();
        if let Some(source) = self.source() {
            op = format!("{op}@{}", &source.hash()[..16]);
            let others =
                interface.signature.dynamic_dims.iter().filter(|&name| Some(name) != interface.tokens.as_ref());
            match self.replaced() {
                Some(library) => shape.extend([(&in_place_of, library.key().to_string())]),
                None => shape.extend(others.map(|name| (name, bucket(values.size(name) as u32).to_string()))),
            }
        }
        OpKey { op, shape: shape.into_iter().map(|(name, value)| (interface.key_of(name), value)).collect() }
    }

    /// The canonical key of the library op that a table's row names. The row may omit defaults.
    pub fn library_key(key: &OpKey) -> Result<OpKey> {
        if !Op::NAMES.contains(&key.op.as_str()) {
            return Err(Error::Input(format!("there is no op `{}`; the ops are {}", key.op, Op::NAMES.join(", "))));
        }
        let settings = key.shape.iter().fold(Settings::default(), |all, (name, value)| all.with(name, value));
        Ok(Op::new(&key.op, &settings.with("tokens", 1))?.key())
    }

    /// The run-time values that it was given, except the token count, under their `--set` keys. For a file that
    /// replaces an op, they are what it takes besides that op's key to make it again.
    pub fn arguments(&self) -> BTreeMap<String, String> {
        if let Some(library) = self.replaced() {
            return library.arguments().into_iter().chain(library.input_types()).collect();
        }
        let interface = &self.0.interface;
        let names = self.0.given.0.args.keys().filter(|&name| Some(name) != interface.tokens.as_ref());
        names.map(|name| interface.key_of(name)).filter_map(|key| Some((key.clone(), self.setting(&key)?))).collect()
    }

    /// The value of a key of `--set`, whether it was set, inferred or left to its default.
    pub fn setting(&self, key: &str) -> Option<String> {
        let (name, call) = (self.0.interface.name_of(key)?, &self.0.values.0);
        let scalar = call
            .args
            .get(name)
            .map(|it| if it.elem == Elem::F32 { it.to_f32().to_string() } else { it.to_i64().to_string() });
        let optional = self.0.interface.signature.tensor(name).filter(|tensor| tensor.optional);
        scalar
            .or_else(|| call.bindings.constants.get(name).map(ToString::to_string))
            .or_else(|| call.bindings.types.get(name).map(ToString::to_string))
            .or_else(|| optional.map(|_| call.bindings.present.contains(name).to_string()))
    }

    /// The tensors that it only reads.
    pub fn inputs(&self) -> &[TensorSpec] {
        &self.0.inputs
    }

    /// The tensors that it writes. It may read them too, as `rms_norm` does `residual`.
    pub fn outputs(&self) -> &[TensorSpec] {
        &self.0.outputs
    }

    /// The FLOPs of its matrix products. They are unknown for a file, which reports 0 unless it replaces an op.
    pub fn flops(&self) -> f64 {
        let op = self.definition();
        (op.recipe().cost)(&op.0.values).0
    }

    /// Its minimum memory traffic, assuming uniform routing.
    pub fn bytes(&self) -> f64 {
        let op = self.definition();
        let whole = op.tensors().filter(|tensor| !op.recipe().sparse.contains(&tensor.name.as_str()));
        whole.map(|tensor| tensor.bytes() as f64).sum::<f64>() + (op.recipe().cost)(&op.0.values).1
    }

    /// The kernels that it needs compiled. They are the same for all token counts of a bucket, except for the alignment
    /// of a file's rows.
    pub fn work(&self, jit: &Jit) -> Work {
        self.arrange(jit).0
    }

    pub fn compile(&self, jit: &Jit, choice: &Choice) -> Result<Ready> {
        self.compile_for(jit, choice, bucket_part(self.tokens()))
    }

    /// The same, and whatever else its bucket's other token counts need, so that none of those waits for the compiler.
    pub fn compile_bucket(&self, jit: &Jit, choice: &Choice) -> Result<Ready> {
        let mut others = bucket_parts(self.tokens());
        others.retain(|&part| self.has_parts(jit) && part != bucket_part(self.tokens()));
        // A failure shows when such a count is met.
        let warm = || others.into_par_iter().for_each(|part| drop(self.compile_for(jit, choice, part)));
        rayon::join(|| self.compile(jit, choice), warm).0
    }

    /// Whether the cost model tells the parts of a bucket apart.
    fn has_parts(&self, jit: &Jit) -> bool {
        let has_open_tiles = self.0.interface.signature.tuning.iter().any(|param| param.candidates.is_empty());
        (self.recipe().tiles_tokens || self.source().is_some())
            && has_open_tiles
            && jit.hardware().target.gpu().is_some()
    }

    fn compile_for(&self, jit: &Jit, choice: &Choice, part: u32) -> Result<Ready> {
        let (work, arranged, arrangement, signatures) = self.arrange_for(jit, part);
        let chosen = jit.choose(&work, choice)?;
        let param = |name: &String| chosen.iter().find_map(|kernel| kernel.report.schedule.params.get(name).copied());
        let shared = work.shared.iter().filter_map(param).collect();
        let signatures = signatures.into_iter().cloned().collect();
        let (key, views, fusions) = (work.key.clone(), arrangement.views, Vec::new());
        let ready = self.ready(Arc::new(Kernels { key, chosen, signatures, views, arranged, shared, fusions }))?;
        let Some(steps) = ready.steps(&work, str::to_owned).filter(|it| it.len() > 1 && self.source().is_some()) else {
            return Ok(ready);
        };
        let fusions = fuse(jit, &Vec::from_iter(steps.into_iter().map(Some)), Freedom::TileSizes)?;
        self.ready(Arc::new(Kernels { fusions, ..Kernels::clone(ready.shared()) }))
    }

    /// Runs this op on the kernels of `other`, the same op at other run-time sizes, so that nothing is compiled or
    /// chosen. They are fast for sizes near their own. A file's kernels refuse to launch on rows that are less aligned
    /// than those they were compiled for.
    pub fn reuse(&self, other: &Ready) -> Result<Ready> {
        let kernels = other.shared();
        if self.key() != kernels.key || other.op().tokens() == 0 {
            return Err(Error::Input(format!("{self:?} cannot run on the kernels of {:?}", other.op())));
        }
        self.ready(kernels.clone())
    }

    pub(crate) fn admit(&self, inputs: &HostTensors) -> Result<()> {
        (self.recipe().admit)(&self.0.values, inputs)
    }

    fn ready(&self, kernels: Arc<Kernels>) -> Result<Ready> {
        let mut values = self.0.values.clone();
        values.0.bindings = kernels.arranged.0.bindings.clone();
        (self.recipe().finish)(&mut values, &kernels.arranged, &kernels.shared)?;
        Ready::new(self, kernels, &values)
    }

    /// The work, the values and arrangement that it was decided from, and its kernels' signatures.
    pub(crate) fn arrange(&self, jit: &Jit) -> (Work, Values, Arrangement, Vec<&Signature>) {
        self.arrange_for(jit, bucket_part(self.tokens()))
    }

    fn arrange_for(&self, jit: &Jit, part: u32) -> (Work, Values, Arrangement, Vec<&Signature>) {
        let Interface { recipe, source, kernels, signature, tokens, .. } = &*self.0.interface;
        let mut values = self.0.values.bucketed();
        let mut arrangement = (recipe.arrange)(&mut values, jit.hardware());
        if let Some(name) = tokens.as_ref().filter(|_| self.has_parts(jit) && self.replaced().is_none()) {
            arrangement.hints = arrangement.hints.with_arg(name, part.into());
        }
        let signatures: Vec<_> = kernels.iter().filter(|it| !arrangement.skipped.contains(&it.name.as_str())).collect();
        let mut pins = (recipe.pins)(&values, jit.hardware().target.gpu());
        if jit.hardware().target.gpu().is_some() && pins.iter().all(|(name, _)| *name != "mma_sync") {
            pins.push(("mma_sync", 0));
        }
        pins.retain(|_| invariance::is_asked(&values));
        pins.extend(&arrangement.pins);
        // As with `--schedule`, a tuning parameter applies to the kernels that have it, and any other field to the
        // matrix kernels, if there are any.
        let tunes = |kernel: &Signature, name: &str| kernel.tuning.iter().any(|param| param.name == name);
        let pinned = |kernel: &Signature| {
            let has_knobs = tunes(kernel, "BM") || !tunes(signature, "BM");
            let own =
                pins.iter().filter(|(name, _)| tunes(kernel, name) || has_knobs && Schedule::KNOBS.contains(name));
            own.map(|&(name, value)| (name.to_owned(), value)).collect()
        };
        // The first kernel's indices are most likely still being computed by the previous launch.
        let specs = signatures.iter().enumerate().map(|(place, kernel)| {
            let placed = self.placements(jit, kernel, &values, &arrangement);
            let placements = placed.into_iter().filter_map(|it| Some((it.name, it.placement?))).collect();
            // Drop the bindings that a kernel ignores, so that more ops share its binary. Specialising reports any error.
            let own = kernel.resolve(&values.0.bindings).unwrap_or_else(|_| values.0.bindings.clone());
            KernelSpec {
                source: source.clone(),
                name: kernel.name.clone(),
                bindings: Bindings { multiples: self.multiples(jit, kernel, &placements), placements, ..own },
                hints: arrangement.hints.clone().with_early_indices(place > 0),
                pinned: pinned(kernel),
                followers: Vec::new(),
            }
        });
        // A `tune` declaration looks like one constant of the file, so all its kernels must get the same value.
        let declared = signature.tuning.iter().filter(|param| !recipe.is_library() && !param.candidates.is_empty());
        let common = declared.filter(|param| kernels.iter().filter(|kernel| kernel.tuning.contains(param)).count() > 1);
        let shared = common.map(|param| param.name.as_str()).chain(recipe.shared.iter().copied()).map(str::to_owned);
        let work =
            Work { key: self.key(), tokens: bucket(self.tokens()), kernels: specs.collect(), shared: shared.collect() };
        (work, values, arrangement, signatures)
    }

    pub(crate) fn recipe(&self) -> &'static Recipe {
        self.0.interface.recipe
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &TensorSpec> {
        self.inputs().iter().chain(self.outputs())
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {} tokens", self.key(), self.tokens())
    }
}

fn open(name: &str) -> Result<(&'static Recipe, Source)> {
    let path = Path::new(name);
    if let Some(recipe) = RECIPES.iter().find(|recipe| recipe.name.eq_ignore_ascii_case(name.trim())) {
        Ok((recipe, Source::library(recipe.file)))
    } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("tile")) || path.is_file() {
        Ok((&Recipe::FILE, Source::read(path)?))
    } else {
        Err(Error::Input(format!("there is no op `{name}`; give a .tile file or one of {}", Op::NAMES.join(", "))))
    }
}
