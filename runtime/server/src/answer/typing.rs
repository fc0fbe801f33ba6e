//! Turns arguments that were written as bare text into JSON, by the types that the function's schema gives them.

use super::cursor::{Miss, Read};
use serde_json::Value;
use std::collections::HashSet;
use tilewright_engine::Shape;

pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// A text's JSON and its type, if it is a value other than a string. Templates print some values as Python does.
pub fn literal(text: &str) -> Option<(&str, &'static str)> {
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let kind = match serde_json::from_str(json).ok()? {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
        Value::String(_) => return None,
    };
    Some((json, kind))
}

/// A text stays a string unless it reads as a type that the schema allows.
pub fn typed(text: &str, shape: &Shape) -> String {
    literal(text).filter(|(_, kind)| shape.allows(kind)).map_or_else(|| quoted(text), |(json, _)| json.into())
}

/// An object, from its keys and the JSON of their values. No key may occur twice.
pub fn object(fields: &[(&str, String)]) -> Read<String> {
    if fields.iter().map(|(key, _)| key).collect::<HashSet<_>>().len() < fields.len() {
        return Err(Miss::Wrong);
    }
    let fields: Vec<_> = fields.iter().map(|(key, json)| format!("{}: {json}", quoted(key))).collect();
    Ok(format!("{{{}}}", fields.join(", ")))
}

pub fn array(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}
