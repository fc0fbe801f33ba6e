//! Writes a JSON schema as part of a grammar, and checks finished values against one.

use super::{Shape, compile, refused};
use crate::Error;
use llguidance::ParserFactory;
use llguidance::toktrie::ApproximateTokEnv;
use serde_json::{Value, json};
use std::sync::LazyLock;

const DEEPEST: usize = 64;
/// The compiler recurses through references, so their number bounds the stack that it takes.
const MOST_REFERENCES: usize = 256;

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

/// How deep a value nests. Its distinct references are added to the list.
fn survey<'a>(value: &'a Value, references: &mut std::collections::HashSet<&'a str>) -> usize {
    references.extend(value["$ref"].as_str());
    let items = value.as_array().into_iter().flatten();
    let inner = items.chain(value.as_object().into_iter().flat_map(|fields| fields.values()));
    inner.map(|it| 1 + survey(it, references)).max().unwrap_or(0)
}

impl Schema {
    pub fn new(json: &Value) -> Result<Schema, Error> {
        let lark = format!("start: {}", Schema::rule(json)?);
        compile(&BYTES, lark.clone()).map(|_| Schema { json: json.clone(), lark })
    }

    /// The body of a Lark rule for the values of a schema.
    pub fn rule(json: &Value) -> Result<String, Error> {
        let mut references = Default::default();
        if survey(json, &mut references) > DEEPEST {
            return Err(refused(format!("it nests over {DEEPEST} deep")));
        } else if references.len() > MOST_REFERENCES {
            return Err(refused(format!("it refers to over {MOST_REFERENCES} definitions")));
        }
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
