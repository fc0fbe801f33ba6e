//! Typed reads of a JSON file, whose errors name the file and the field.

use crate::Error;
use crate::files::{bad_file, parse_object, read_text};
use regex::{Captures, Regex};
use serde_json::{Map, Value};
use std::path::Path;
use std::sync::LazyLock;

/// Far larger than in any model, and small enough that no product of three sizes overflows.
const LARGEST_SIZE: u64 = 1 << 20;

/// Matches a string, or else the `Infinity` that Python writes and JSON lacks.
static INFINITY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"("(?:[^"\\]|\\.)*")|\bInfinity\b"#).expect("the pattern is valid"));

/// Null is the same as absent, and `a.b` looks inside `a`.
pub struct Fields<'a> {
    path: &'a Path,
    object: Map<String, Value>,
    /// What errors put before a field's name.
    prefix: &'static str,
}

impl<'a> Fields<'a> {
    /// `Infinity` reads as a string.
    pub fn read(path: &Path) -> Result<Fields<'_>, Error> {
        let quoted = |found: &Captures| found.get(1).map_or("\"Infinity\"", |string| string.as_str()).to_owned();
        Ok(Fields { path, object: parse_object(path, &INFINITY.replace_all(&read_text(path)?, quoted))?, prefix: "" })
    }

    /// The fields of the language model. A multimodal config has them in `text_config`, except for those that are
    /// `shared` and that it sets itself.
    pub fn text(&self, shared: impl Fn(&str, &Value) -> bool) -> Fields<'a> {
        let Some(Value::Object(inner)) = self.get("text_config") else {
            return Fields { object: self.object.clone(), ..*self };
        };
        let outer = self.object.iter().filter(|(name, value)| !value.is_null() && shared(name, value));
        let object = inner.iter().chain(outer).map(|(name, value)| (name.clone(), value.clone())).collect();
        Fields { path: self.path, object, prefix: "text_config." }
    }

    pub fn path(&self) -> &Path {
        self.path
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        let mut parts = name.split('.');
        let outer = self.object.get(parts.next()?)?;
        parts.try_fold(outer, |value, part| value.get(part)).filter(|value| !value.is_null())
    }

    /// Whether a field is an explicit null, for the rare field where that does not mean the default.
    pub fn is_null(&self, name: &str) -> bool {
        self.object.get(name).is_some_and(Value::is_null)
    }

    /// The first of a field's alternative names that the file has, or `names[0]` if it has none.
    pub fn spelling<'n>(&self, names: &[&'n str]) -> &'n str {
        names.iter().find(|name| self.get(name).is_some()).unwrap_or(&names[0])
    }

    pub fn expected(&self, name: &str, what: &str) -> Error {
        let found = self.get(name).map_or("missing".into(), |value| format!("{:.200}", value.to_string()));
        bad_file(self.path, format!("{}{name} is {found}; expected {what}", self.prefix))
    }

    pub fn unsupported(&self, name: &str) -> Error {
        let value = self.get(name).unwrap_or(&Value::Null).to_string();
        bad_file(self.path, format!("{}{name} = {value:.200} is not supported", self.prefix))
    }

    /// Refuses an option unless it is absent or has one of the supported values.
    pub fn only(&self, name: &str, supported: &[Value]) -> Result<(), Error> {
        let same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        match self.get(name) {
            Some(value) if !supported.iter().any(|other| same(value, other)) => Err(self.unsupported(name)),
            _ => Ok(()),
        }
    }

    /// As [`Fields::only`], for options that each have one supported value.
    pub fn fixed<const N: usize>(&self, options: [(&str, Value); N]) -> Result<(), Error> {
        options.into_iter().try_for_each(|(name, value)| self.only(name, &[value]))
    }

    /// Reads a size that may be 0.
    pub fn natural(&self, name: &str, default: usize) -> Result<usize, Error> {
        if self.get(name).is_some_and(|value| value == 0) { Ok(0) } else { self.size(name, Some(default)) }
    }

    pub fn size(&self, name: &str, default: Option<usize>) -> Result<usize, Error> {
        self.count(name, default, LARGEST_SIZE)
    }

    /// Reads a size where 0 means "none".
    pub fn optional_size(&self, name: &str) -> Result<Option<usize>, Error> {
        self.get(name).filter(|&value| value != 0).map(|_| self.size(name, None)).transpose()
    }

    pub fn count(&self, name: &str, default: Option<usize>, most: u64) -> Result<usize, Error> {
        let read = |value: &Value| value.as_u64().filter(|n| (1..=most).contains(n)).map(|n| n as usize);
        self.get(name)
            .map_or(default, read)
            .ok_or_else(|| self.expected(name, &format!("a whole number from 1 to {most}")))
    }

    pub fn positive(&self, name: &str, default: impl Into<Option<f64>>) -> Result<f64, Error> {
        let read = |value: &Value| value.as_f64().filter(|&x| x > 0.0 && (x as f32).is_normal());
        self.get(name).map_or(default.into(), read).ok_or_else(|| self.expected(name, "a positive number"))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool, Error> {
        self.get(name).map_or(Some(default), Value::as_bool).ok_or_else(|| self.expected(name, "true or false"))
    }

    /// Reads a list with one of two values for each layer, and returns whether each entry is the second value.
    pub fn pattern(&self, name: &str, layers: usize, values: [Value; 2]) -> Result<Option<Vec<bool>>, Error> {
        Ok(self.kinds(name, layers, &values)?.map(|kinds| kinds.into_iter().map(|kind| kind == 1).collect()))
    }

    /// Reads a list with one of these values for each layer, and returns each entry's place among them.
    pub fn kinds(&self, name: &str, layers: usize, values: &[Value]) -> Result<Option<Vec<usize>>, Error> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let list = value.as_array().filter(|list| list.len() == layers);
        let list = list.ok_or_else(|| self.expected(name, &format!("a list of {layers} entries")))?;
        let kind = |entry: &Value| {
            let why = || format!("{}{name} holds {:.200}, which is not supported", self.prefix, entry.to_string());
            values.iter().position(|value| value == entry).ok_or_else(|| bad_file(self.path, why()))
        };
        list.iter().map(kind).collect::<Result<_, _>>().map(Some)
    }

    pub fn stop_tokens(&self) -> Result<Option<Vec<u32>>, Error> {
        let Some(value) = self.get("eos_token_id") else { return Ok(None) };
        let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let ids: Option<Vec<u32>> = ids.iter().map(|id| id.as_u64()?.try_into().ok()).collect();
        ids.map(Some).ok_or_else(|| self.expected("eos_token_id", "a token id or a list of them"))
    }
}
