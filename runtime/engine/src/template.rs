//! Chat templates, rendered as transformers renders them.

use crate::files::{bad_file, read_object, read_text};
use crate::{Error, ModelFiles};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};
use std::path::PathBuf;

const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const FILES: [&str; 3] = [SETTINGS, SPECIAL_TOKENS, TEMPLATE];

/// A template comes with the model, so one that loops for ever must be stopped. A turn takes about a hundred.
const MOST_INSTRUCTIONS: u64 = 10_000_000;

pub struct ChatTemplate {
    path: PathBuf,
    source: String,
    /// `bos_token`, `eos_token` and the like.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// `None` if the model has none. Load the [`Tokenizer`](crate::Tokenizer) first: that downloads these files.
    pub fn load(files: &ModelFiles) -> Result<Option<ChatTemplate>, Error> {
        let mut settings = Map::new();
        for path in [SPECIAL_TOKENS, SETTINGS].iter().filter_map(|name| files.present(name)) {
            settings.extend(read_object(&path)?.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let (path, source) = match (files.present(TEMPLATE), files.present(SETTINGS), settings.get("chat_template")) {
            (Some(path), ..) => (path.clone(), read_text(&path)?),
            (None, Some(path), Some(value)) => {
                let default = value.as_array().and_then(|named| named.iter().find(|one| one["name"] == "default"));
                let source = default.map_or(value, |one| &one["template"]).as_str();
                let why = "chat_template should be a string, or a list that has a template named default";
                (path.clone(), source.ok_or_else(|| bad_file(&path, why))?.to_owned())
            }
            _ => return Ok(None),
        };
        let special_tokens = settings
            .into_iter()
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name, token.get("content").unwrap_or(&token).as_str()?.into())))
            .collect();
        // Jinja reads every line ending as a line feed.
        Ok(Some(ChatTemplate { path, source: source.replace("\r\n", "\n"), special_tokens }))
    }

    /// The conversation, up to where the assistant's next turn begins. A message has a `role` and a `content`, and
    /// `variables` are the template's own options, such as `enable_thinking`.
    pub fn render(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<String, Error> {
        let mut context = self.special_tokens.clone();
        context.insert("add_generation_prompt".into(), true.into());
        context.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        context.extend(variables.clone());
        context.insert("messages".into(), json!(messages));
        environment()
            .and_then(|environment| environment.render_named_str("chat_template", &self.source, Serde(&context)))
            .map_err(|error| bad_file(&self.path, format!("the chat template fails: {error}")))
    }
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let invalid = |why: String| minijinja::Error::new(ErrorKind::InvalidOperation, why);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MOST_INSTRUCTIONS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", move |why: String| Err::<String, _>(invalid(why)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(&format, &jiff::ZonedDateTime::now()).map_err(|error| invalid(error.to_string()))
    });
    Ok(environment)
}

/// Python's `json.dumps`, which transformers has in place of Jinja's filter: it escapes no HTML and keeps the keys' order.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut json = serde_json::to_value(&value)
        .map_err(|error| minijinja::Error::new(ErrorKind::BadSerialization, error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent = options.get::<Option<u8>>("indent")?;
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let [comma, colon] = match separators.as_deref() {
        Some([comma, colon]) => [comma.as_str(), colon],
        _ => [if indent.is_some() { "," } else { ", " }, ": "],
    };
    let mut text = dumped(&json, [comma, colon], indent.map(usize::from), 0);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        let escaped = |unit: u16| {
            u8::try_from(unit)
                .ok()
                .filter(u8::is_ascii)
                .map_or_else(|| format!("\\u{unit:04x}"), |it| char::from(it).into())
        };
        text = text.encode_utf16().map(escaped).collect();
    }
    options.assert_all_used().map(|()| text)
}

fn dumped(value: &Value, [comma, colon]: [&str; 2], indent: Option<usize>, depth: usize) -> String {
    let inner = |value| dumped(value, [comma, colon], indent, depth + 1);
    let (open, items, close): (_, Vec<_>, _) = match value {
        Value::Array(items) if !items.is_empty() => ('[', items.iter().map(inner).collect(), ']'),
        Value::Object(fields) if !fields.is_empty() => {
            ('{', fields.iter().map(|(key, it)| format!("{}{colon}{}", json!(key), inner(it))).collect(), '}')
        }
        _ => return value.to_string(),
    };
    let [own, deeper] = [depth, depth + 1]
        .map(|depth| indent.map(|width| format!("\n{}", " ".repeat(width * depth))).unwrap_or_default());
    format!("{open}{deeper}{}{own}{close}", items.join(&format!("{comma}{deeper}")))
}
