//! Chat templates, rendered as transformers renders them.

use crate::files::{bad_file, read_object, read_text};
use crate::{Error, ModelFiles};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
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
    environment.add_function("raise_exception", move |why: String| Err::<String, _>(invalid(why)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(&format, &jiff::ZonedDateTime::now()).map_err(|error| invalid(error.to_string()))
    });
    Ok(environment)
}
