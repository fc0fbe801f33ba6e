//! A nested value of a JSON file, whose errors name the file and the value's path. Keys here may contain dots.

use crate::Error;
use crate::config::Fields;
use crate::files::bad_file;
use serde_json::Value;
use std::path::Path;

/// Null is the same as absent.
#[derive(Clone)]
pub struct Node<'a> {
    path: &'a Path,
    name: String,
    value: &'a Value,
}

impl<'a> Node<'a> {
    pub fn of(fields: &'a Fields, name: &str) -> Node<'a> {
        Node { path: fields.path(), name: name.into(), value: fields.get(name).unwrap_or(&Value::Null) }
    }

    pub fn at(&self, key: &str) -> Node<'a> {
        Node { path: self.path, name: format!("{}.{key}", self.name), value: &self.value[key] }
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub fn is(&self, value: &Value) -> bool {
        self.value == value
    }

    pub fn is_true(&self) -> bool {
        self.is(&Value::Bool(true))
    }

    /// The string in lower case, or an empty string for any other value.
    pub fn text(&self) -> String {
        self.value.as_str().unwrap_or_default().to_lowercase()
    }

    pub fn string(&self) -> Result<&'a str, Error> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn size(&self) -> Result<usize, Error> {
        let size = self.value.as_u64().and_then(|size| usize::try_from(size).ok()).filter(|&size| size > 0);
        size.ok_or_else(|| self.expected("a positive whole number"))
    }

    /// The rows and columns of a block.
    pub fn block(&self) -> Result<[usize; 2], Error> {
        match &self.items()[..] {
            [rows, columns] => Ok([rows.size()?, columns.size()?]),
            _ => Err(self.expected("the rows and columns of a block")),
        }
    }

    /// The items of a list. Any other value counts as a list of one.
    pub fn items(&self) -> Vec<Node<'a>> {
        let item = |(index, value)| Node { path: self.path, name: format!("{}[{index}]", self.name), value };
        match self.value {
            Value::Null => Vec::new(),
            Value::Array(list) => list.iter().enumerate().map(item).collect(),
            _ => vec![self.clone()],
        }
    }

    /// The entries of an object, in the file's order.
    pub fn entries(&self) -> Result<Vec<(&'a str, Node<'a>)>, Error> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Object(object) => Ok(object.keys().map(|key| (key.as_str(), self.at(key))).collect()),
            _ => Err(self.expected("an object")),
        }
    }

    /// Refuses it unless it is absent or has one of the supported values.
    pub fn only(&self, supported: &[Value]) -> Result<(), Error> {
        if !self.is_set() || supported.contains(self.value) { Ok(()) } else { Err(self.unsupported()) }
    }

    pub fn unsupported(&self) -> Error {
        if !self.is_set() {
            return bad_file(self.path, format!("{} is missing", self.name));
        }
        bad_file(self.path, format!("{} = {:.200} is not supported", self.name, self.value.to_string()))
    }

    pub fn expected(&self, what: &str) -> Error {
        bad_file(self.path, format!("{} is {:.200}; expected {what}", self.name, self.value.to_string()))
    }
}
