//! The `KEY=VALUE` pairs of `--set`.

use crate::library::RECIPES;
use crate::{Error, Op, Result};
use std::collections::BTreeMap;
use tilewright_jit::Source;

/// Keys are matched in any letter case. Each op defines which keys are valid.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    pub fn parse(pairs: &[impl AsRef<str>]) -> Result<Settings> {
        let mut settings = Settings::default();
        for pair in pairs.iter().map(AsRef::as_ref) {
            let parts = pair.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
            let Some((key, value)) = parts.filter(|(key, value)| !key.is_empty() && !value.is_empty()) else {
                return Err(Error::Input(format!("--set takes KEY=VALUE, not `{pair}`")));
            };
            if let Some(earlier) = settings.get(key).filter(|earlier| !earlier.eq_ignore_ascii_case(value)) {
                return Err(Error::Input(format!("`{key}` is set twice, to {earlier} and to {value}")));
            }
            settings = settings.with(key, value);
        }
        Ok(settings)
    }

    /// Sets `key`, replacing any earlier value.
    pub fn with(mut self, key: &str, value: impl ToString) -> Settings {
        self.0.insert(key.to_ascii_lowercase(), value.to_string());
        self
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(&key.to_ascii_lowercase()).map(String::as_str)
    }

    /// The pairs, with the keys in lower case.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl Op {
    /// The tuning parameters of a library op's kernels, with repeats. A schedule sets these, and settings do not.
    pub fn tuning_parameters(name: &str) -> Vec<String> {
        let Some(recipe) = RECIPES.iter().find(|recipe| recipe.name == name) else { return Vec::new() };
        let source = Source::library(recipe.file);
        let kernels = source.module().kernels().iter().filter(|kernel| recipe.kernels.contains(&kernel.name.as_str()));
        kernels.flat_map(|kernel| &kernel.tuning).map(|param| param.name.clone()).collect()
    }
}
