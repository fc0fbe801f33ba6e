//! What a JSON schema says about the types in a value, through its references and alternatives.

use serde_json::Value;

/// The limit on the subschemas that are looked at for one place, since references may form a cycle.
const MOST_PARTS: usize = 256;

/// The subschemas that may describe one place in a value.
pub struct Shape<'a> {
    root: &'a Value,
    parts: Vec<&'a Value>,
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

impl<'a> Shape<'a> {
    pub fn of(root: &'a Value) -> Shape<'a> {
        Shape::new(root, vec![root])
    }

    fn new(root: &'a Value, mut parts: Vec<&'a Value>) -> Shape<'a> {
        let mut next = 0;
        while let Some(&part) = parts.get(next).filter(|_| parts.len() < MOST_PARTS) {
            parts.extend(part["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
            parts.extend(["anyOf", "oneOf", "allOf"].iter().filter_map(|key| part[key].as_array()).flatten());
            next += 1;
        }
        Shape { root, parts }
    }

    pub fn field(&self, key: &str) -> Shape<'a> {
        let own = |part: &&'a Value| part["properties"].get(key).or(part.get("additionalProperties"));
        Shape::new(self.root, self.parts.iter().filter_map(own).collect())
    }

    pub fn item(&self) -> Shape<'a> {
        let each = |part: &&'a Value| part["prefixItems"].as_array().into_iter().flatten().chain(part.get("items"));
        Shape::new(self.root, self.parts.iter().flat_map(each).collect())
    }

    /// Whether the schema names this type, or has a constant of it. An `integer` counts as a `number`.
    pub fn allows(&self, kind: &str) -> bool {
        let is_named = |name: &Value| name == kind || (name == "integer" && kind == "number");
        self.parts.iter().any(|part| {
            let mut constants = part["enum"].as_array().into_iter().flatten().chain(part.get("const"));
            is_named(&part["type"])
                || part["type"].as_array().is_some_and(|names| names.iter().any(is_named))
                || constants.any(|it| kind_of(it) == kind)
        })
    }

    /// The value with each object's keys in the order of the schema that fits them best.
    pub(super) fn ordered(&self, value: &Value) -> Value {
        match value {
            Value::Array(items) => {
                let shape = self.item();
                items.iter().map(|item| shape.ordered(item)).collect()
            }
            Value::Object(fields) => {
                let lists = self.parts.iter().filter_map(|part| part["properties"].as_object());
                let best =
                    lists.min_by_key(|it| (fields.keys().filter(|key| !it.contains_key(*key)).count(), it.len()));
                let required = self.parts.iter().filter_map(|part| part["required"].as_array()).flatten();
                let named = best.into_iter().flat_map(|it| it.keys().map(String::as_str));
                let mut ordered = serde_json::Map::new();
                for key in named.chain(required.filter_map(Value::as_str)).chain(fields.keys().map(String::as_str)) {
                    if let Some(field) = fields.get(key).filter(|_| !ordered.contains_key(key)) {
                        ordered.insert(key.into(), self.field(key).ordered(field));
                    }
                }
                ordered.into()
            }
            other => other.clone(),
        }
    }
}
