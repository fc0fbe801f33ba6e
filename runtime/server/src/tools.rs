//! The tools that a chat request offers, and which of them the model may or must call.

use crate::answer::Call;
use crate::error::ApiError;
use crate::params::{Body, expected};
use serde_json::{Value, json};
use tilewright_engine::{Schema, Shape};

const MOST_TOOLS: usize = 512;
const LONGEST_NAME: usize = 128;

pub struct Tool {
    pub name: String,
    pub parameters: Value,
    /// For a strict tool, what its arguments must fit.
    strict: Option<Schema>,
}

#[derive(Default)]
pub struct Tools {
    /// All of them as the client sent them, for the template.
    pub offered: Vec<Value>,
    /// Those that `tool_choice` allows.
    pub callable: Vec<Tool>,
    pub is_required: bool,
    pub is_parallel: bool,
}

impl Tool {
    fn read(index: usize, tool: &Value) -> Result<Tool, ApiError> {
        let bad = |why: &str| ApiError::bad("tools", format!("`tools`[{index}] {why}"));
        let function = &tool["function"];
        if tool["type"] != "function" || !function.is_object() {
            return Err(bad("should have the `type` `function`, and a `function`"));
        }
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
        let is_name = |name: &&str| (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_allowed);
        let name = function["name"].as_str().filter(is_name).ok_or_else(|| {
            bad(&format!("should have a `name` of 1 to {LONGEST_NAME} letters, digits and any of `_-.:/`"))
        })?;
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({ "additionalProperties": false }),
            given if given.is_object() && (given["type"].is_null() || given["type"] == "object") => given.clone(),
            _ => return Err(bad("should have as its `parameters` the JSON schema of an object")),
        };
        parameters["type"] = "object".into();
        let strict = match function["strict"] {
            Value::Null | Value::Bool(false) => None,
            Value::Bool(true) => Some(Schema::new(&parameters).map_err(|error| bad(&format!("is strict: {error}")))?),
            _ => return Err(bad("should have true or false as `strict`")),
        };
        Ok(Tool { name: name.into(), parameters, strict })
    }
}

impl Tools {
    pub fn read(body: &mut Body) -> Result<Tools, ApiError> {
        let what = format!("a list of at most {MOST_TOOLS} tools");
        let offered: Vec<Value> = body.take("tools", &what)?.unwrap_or_default();
        if offered.len() > MOST_TOOLS {
            return Err(expected("tools", &what));
        }
        let mut callable = Vec::<Tool>::new();
        for (index, tool) in offered.iter().enumerate() {
            let tool = Tool::read(index, tool)?;
            if callable.iter().any(|other| other.name == tool.name) {
                return Err(ApiError::bad("tools", format!("`tools` has `{}` twice", tool.name)));
            }
            callable.push(tool);
        }

        let what = "`auto`, `none`, `required`, a function, or `allowed_tools` with a `mode` and `tools`";
        let choice: Value = body.take("tool_choice", what)?.unwrap_or("auto".into());
        let (is_named, allowed) = (choice["type"] == "function", &choice["allowed_tools"]);
        let (mode, chosen) = match allowed["tools"].as_array() {
            _ if is_named => (Some("required"), Some(std::slice::from_ref(&choice))),
            Some(tools) if choice["type"] == "allowed_tools" => (allowed["mode"].as_str(), Some(&tools[..])),
            _ => (choice.as_str(), None),
        };
        if let Some(chosen) = chosen {
            let names: Vec<_> = chosen.iter().map(|it| it["function"]["name"].as_str().unwrap_or_default()).collect();
            if let Some(name) = names.iter().find(|name| callable.iter().all(|tool| tool.name != **name)) {
                let message = format!("`tool_choice` names `{name:.200}`, which is not in `tools`");
                return Err(ApiError::bad("tool_choice", message));
            }
            callable.retain(|tool| names.contains(&tool.name.as_str()));
        }
        match mode {
            Some("none") => callable.clear(),
            Some("required") if callable.is_empty() => {
                return Err(ApiError::bad("tool_choice", "`tool_choice` requires a call, and there are no `tools`"));
            }
            Some("auto" | "required") => {}
            _ => return Err(expected("tool_choice", what)),
        }
        let is_parallel = body.take("parallel_tool_calls", "true or false")?.unwrap_or(true) && !is_named;
        Ok(Tools { offered, callable, is_required: mode == Some("required"), is_parallel })
    }

    fn find(&self, name: &str) -> Option<&Tool> {
        self.callable.iter().find(|tool| tool.name == name)
    }

    pub fn shape(&self, name: &str) -> Option<Shape<'_>> {
        self.find(name).map(|tool| Shape::of(&tool.parameters))
    }

    pub fn admits(&self, call: &Call) -> bool {
        let fits = |schema: &Schema| serde_json::from_str(&call.arguments).is_ok_and(|it| schema.accepts(&it));
        self.find(&call.name).is_some_and(|tool| tool.strict.as_ref().is_none_or(fits))
    }
}
