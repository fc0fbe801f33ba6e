//! The values of an op's dimensions, constants, types and scalars, by their names in its source.

use crate::{Error, Result};
use tilewright_dsl::{Call, Constant};
use tilewright_ir::{Elem, MAX_DIM};
use tilewright_jit::{Hints, bucket};

#[derive(Clone, Debug, Default)]
pub struct Values(pub Call);

impl Values {
    /// A dimension, or an integer constant or scalar.
    pub fn get(&self, name: &str) -> Option<i64> {
        match (self.0.args.get(name), self.0.bindings.constants.get(name)) {
            (Some(scalar), _) => Some(scalar.to_i64()),
            (_, Some(Constant::Int(value))) => Some(*value),
            _ => None,
        }
    }

    /// The value of a size, which the caller knows to be set and not negative.
    pub fn size(&self, name: &str) -> u64 {
        self.get(name).map_or(0, |value| value.max(0).cast_unsigned())
    }

    pub fn product(&self, names: &[&str]) -> f64 {
        names.iter().map(|name| self.size(name) as f64).product()
    }

    pub fn has(&self, name: &str) -> bool {
        let Call { bindings, args } = &self.0;
        args.contains_key(name) || bindings.constants.contains_key(name) || bindings.types.contains_key(name)
    }

    /// Sets a dynamic dimension or an integer scalar.
    pub fn set(&mut self, name: &str, value: u64) -> Result<()> {
        if value > MAX_DIM.into() {
            return Err(Error::Input(format!("these sizes need {name} = {value}, and the limit is {MAX_DIM}")));
        }
        self.0.args.insert(name.to_owned(), (value as i32).into());
        Ok(())
    }

    pub fn set_default(&mut self, name: &str, value: u64) -> Result<()> {
        if self.has(name) { Ok(()) } else { self.set(name, value) }
    }

    /// If the static dimension `name` is unset, gives it the value of `other`.
    pub fn set_alike(&mut self, name: &str, other: &str) {
        if let Some(value) = self.0.bindings.constants.get(other).cloned() {
            self.0.bindings.constants.entry(name.to_owned()).or_insert(value);
        }
    }

    /// Rounds each run-time integer up to its bucket. Everything that is compiled is decided from the result.
    pub fn bucketed(&self) -> Values {
        let mut values = self.clone();
        for scalar in values.0.args.values_mut().filter(|scalar| scalar.elem == Elem::I32 && scalar.to_i32() >= 0) {
            scalar.bits = bucket(scalar.word()).into();
        }
        values
    }

    /// The run-time integers, for the cost model.
    pub fn hints(&self) -> Hints {
        let integers = self.0.args.iter().filter(|(_, scalar)| scalar.elem.is_index());
        integers.fold(Hints::default(), |hints, (name, scalar)| hints.with_arg(name, scalar.to_i64() as f64))
    }
}
