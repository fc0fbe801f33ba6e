//! A user's file in the place of a library op.

use crate::{Error, Op, Result, Settings, TensorSpec};
use std::sync::Arc;
use tilewright_jit::Source;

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
        let instance = Arc::make_mut(&mut op.0);
        (instance.storage, instance.replaced) = (self.0.storage.clone(), Some(self.clone()));
        Ok(op)
    }

    /// The library op that this one [replaces](Op::replaced_by).
    pub fn replaced(&self) -> Option<&Op> {
        self.0.replaced.as_ref()
    }
}
