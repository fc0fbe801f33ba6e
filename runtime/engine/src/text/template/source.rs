//! Where a model keeps its chat template.

use crate::files::{bad_file, read_object, read_text};
use crate::text::tokenizer::SETTINGS;
use crate::{Error, ModelFiles};
use serde_json::Value;
use std::path::PathBuf;

const TEMPLATE: &str = "chat_template.jinja";
const NAMED_TEMPLATE: &str = "additional_chat_templates/default.jinja";
/// Where transformers' processors once saved it.
const OLD_TEMPLATE: &str = "chat_template.json";
pub(crate) const FILES: [&str; 3] = [TEMPLATE, NAMED_TEMPLATE, OLD_TEMPLATE];

/// The template that transformers would take, and its file.
pub fn find(files: &ModelFiles) -> Result<Option<(PathBuf, String)>, Error> {
    if let Some(path) = [NAMED_TEMPLATE, TEMPLATE].iter().find_map(|name| files.present(name)) {
        return read_text(&path).map(|text| Some((path, text)));
    }
    for path in [SETTINGS, OLD_TEMPLATE].iter().filter_map(|name| files.present(name)) {
        let fields = read_object(&path)?;
        let text = match fields.get("chat_template") {
            None | Some(Value::Null) => continue,
            Some(Value::Array(named)) => named.iter().find(|one| one["name"] == "default").map(|one| &one["template"]),
            Some(Value::Object(named)) => named.get("default"),
            text => text,
        };
        let why = "chat_template should be a string, or a list that has a template named default";
        let text = text.and_then(Value::as_str).ok_or_else(|| bad_file(&path, why))?;
        return Ok(Some((path, text.into())));
    }
    Ok(None)
}
