//! A user's file in the place of a library op.

use crate::{Error, Op, Result, Settings, Storage, TensorSpec};
use std::collections::BTreeMap;
use std::sync::Arc;
use tilewright_dsl::Size;
use tilewright_ir::Elem;
use tilewright_jit::{OpKey, Source};

impl Op {
    /// A user's file that is to compute what this library op does. It must have all of the op's tensors, under their
    /// names, and may write others as scratch memory. Its scalars and constants take the op's settings of the same name.
    pub fn replaced_by(&self, source: &Source) -> Result<Op> {
        let names =
            source.module().kernels().iter().flat_map(|kernel| {
                kernel.scalars.iter().map(|it| &it.name).chain(kernel.consts.iter().map(|it| &it.name))
            });
        let known = names.filter_map(|name| Some((name, self.setting(name)?)));
        let settings = known.fold(Settings::default(), |all, (name, value)| all.with(name, value));
        let mut op = Op::from_source(source, &settings, &Vec::from_iter(self.tensors().cloned()))?;
        let is_among = |specs: &[TensorSpec], spec: &TensorSpec| specs.contains(spec);
        if let Some(spec) = self.inputs().iter().find(|spec| !is_among(op.inputs(), spec)) {
            return Err(Error::Input(format!("`{}` only reads `{}`, so it must not be `mut`", self.name(), spec.name)));
        }
        if let Some(spec) = self.outputs().iter().find(|spec| !is_among(op.outputs(), spec)) {
            return Err(Error::Input(format!("`{}` writes `{}`, so it must be `mut`", self.name(), spec.name)));
        }
        let mut scalars = source.module().kernels().iter().flat_map(|kernel| &kernel.scalars);
        if let Some(scalar) = scalars.find(|scalar| settings.get(&scalar.name).is_none()) {
            return Err(Error::Input(format!("`{}` has no setting for the scalar `{}`", self.name(), scalar.name)));
        }
        self.check_dynamic(&op)?;
        let instance = Arc::make_mut(&mut op.0);
        (instance.storage, instance.replaced) = (self.0.storage.clone(), Some(self.clone()));
        Ok(op)
    }

    /// The library op that this one [replaces](Op::replaced_by).
    pub fn replaced(&self) -> Option<&Op> {
        self.0.replaced.as_ref()
    }

    /// The op that says what this one's inputs and results are: the one that it replaces, or else itself.
    pub fn definition(&self) -> &Op {
        self.replaced().unwrap_or(self)
    }

    /// How a tensor lies in memory, unless it is dense and aligned.
    pub fn storage(&self, name: &str) -> Option<&Storage> {
        self.0.storage.get(name)
    }

    /// The key of the library op, if `key` is that of a file in its place.
    pub fn replaced_key(key: &OpKey) -> Option<OpKey> {
        let mut words = key.shape.get(OpKey::IN_PLACE_OF).filter(|_| key.is_file())?.split_whitespace();
        let op = words.next().filter(|name| Op::NAMES.contains(name))?.to_owned();
        let pairs = words.map(|word| word.split_once('=').map(|(name, value)| (name.into(), value.into())));
        Some(OpKey { op, shape: pairs.collect::<Option<_>>()? })
    }

    /// The types of small inputs, which a library op's key omits, and which a file that replaces it is compiled for.
    pub(crate) fn input_types(&self) -> BTreeMap<String, String> {
        let keys = self.recipe().input_types.iter().map(|(name, _)| self.0.interface.key_of(name));
        keys.filter_map(|key| Some((key.clone(), self.setting(&key)?))).collect()
    }

    /// For a file that replaces an op, the same file in the place of the changed op.
    pub(crate) fn with_replaced(&self, change: impl FnOnce(&Op) -> Result<Op>) -> Option<Result<Op>> {
        self.replaced().map(|library| change(library)?.replaced_by(&self.0.interface.source))
    }

    /// Refuses a file that would be compiled for a size that changes from step to step.
    fn check_dynamic(&self, file: &Op) -> Result<()> {
        let (own, is_dynamic) = (&self.0.interface.signature, |size: &Size| !size.dynamic_dims().is_empty());
        let refuse = |what: String, cure: &str| {
            Err(Error::Input(format!(
                "{what} changes from one run of `{}` to the next, so it must be {cure}",
                own.name
            )))
        };
        for param in file.0.interface.kernels.iter().flat_map(|kernel| &kernel.tensors) {
            let mut axes = own.tensor(&param.name).into_iter().flat_map(|it| it.dims.iter().zip(&param.dims));
            let is_given = self.tensors().any(|spec| spec.name == param.name);
            if let Some(axis) = axes.position(|(own, other)| is_given && is_dynamic(own) && !is_dynamic(other)) {
                return refuse(format!("axis {axis} of `{}`", param.name), "a `dyn` dimension");
            }
        }
        for param in &file.0.interface.signature.consts {
            let argument = self.0.interface.name_of(&param.name).and_then(|name| self.0.values.0.args.get(name));
            if argument.is_some_and(|it| it.elem != Elem::F32) {
                return refuse(format!("`{}`", param.name), "a scalar, and not a `const`");
            }
        }
        Ok(())
    }
}
