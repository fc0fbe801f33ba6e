//! Writes a JSON schema as part of a grammar, and checks finished values against one.

use super::{Shape, compile, refused};
use crate::Error;
use llguidance::ParserFactory;
use llguidance::toktrie::ApproximateTokEnv;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::LazyLock;

const DEEPEST: usize = 64;
const DEEPEST_EXPANDED: usize = 512;
const MOST_VALUES: usize = 200_000;

/// Compiles for a vocabulary in which each byte is its own id.
static BYTES: LazyLock<ParserFactory> = LazyLock::new(|| {
    let factory = ParserFactory::new(&ApproximateTokEnv::single_byte_env(), Default::default(), &[]);
    let mut factory = factory.expect("it has no patterns that could be wrong");
    factory.quiet();
    factory
});

/// A JSON schema that is known to be supported.
#[derive(Clone, Debug)]
pub struct Schema {
    json: Value,
    lark: String,
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|fields| fields.values()))
}

fn nesting(value: &Value) -> usize {
    children(value).map(|it| 1 + nesting(it)).max().unwrap_or(0)
}

/// How many values a schema has once its references are written out, which llguidance may do. `known` has the sizes of
/// the references so far. One that leads back to itself counts once.
fn expanded<'a>(
    root: &'a Value,
    value: &'a Value,
    known: &mut HashMap<&'a str, usize>,
    depth: usize,
) -> Result<usize, Error> {
    if depth > DEEPEST_EXPANDED {
        return Err(refused(format!("it nests over {DEEPEST_EXPANDED} deep through its references")));
    }
    let mut size = 1;
    if let Some(path) = value["$ref"].as_str() {
        if !known.contains_key(path) {
            known.insert(path, 1);
            let step = |it: &'a Value, key: &str| it.get(key).or_else(|| it.get(key.parse::<usize>().ok()?));
            if let Some(target) = path.strip_prefix("#/").and_then(|keys| keys.split('/').try_fold(root, step)) {
                let own = expanded(root, target, known, depth + 1)?;
                known.insert(path, own);
            }
        }
        size += known[path];
    }
    for child in children(value) {
        size += expanded(root, child, known, depth + 1)?;
    }
    if size > MOST_VALUES {
        return Err(refused(format!("it is too large: over {MOST_VALUES} values with its references written out")));
    }
    Ok(size)
}

impl Schema {
    pub fn new(json: &Value) -> Result<Schema, Error> {
        let lark = format!("start: {}", Schema::rule(json)?);
        compile(&BYTES, lark.clone()).map(|_| Schema { json: json.clone(), lark })
    }

    pub fn json(&self) -> &Value {
        &self.json
    }

    /// The body of a Lark rule for the values of a schema.
    pub fn rule(json: &Value) -> Result<String, Error> {
        if nesting(json) > DEEPEST {
            return Err(refused(format!("it nests over {DEEPEST} deep")));
        }
        expanded(json, json, &mut HashMap::new(), 0)?;
        let mut schema = json.as_object().ok_or_else(|| refused("a schema should be an object"))?.clone();
        // With no bound on white space, a model can write nothing else until its token limit.
        schema.insert("x-guidance".into(), json!({ "whitespace_pattern": r"[ \n\t]{1,40}" }));
        Ok(format!("%json {}", Value::from(schema)))
    }

    pub fn accepts(&self, value: &Value) -> bool {
        // A grammar takes an object's keys in one order only.
        let text = Shape::of(&self.json).ordered(value).to_string().replace('\x7f', "\\u007f");
        let bytes: Vec<_> = text.bytes().map(u32::from).collect();
        compile(&BYTES, self.lark.clone())
            .is_ok_and(|mut matcher| matcher.consume_tokens(&bytes).is_ok() && matcher.is_accepting().unwrap_or(false))
    }
}
