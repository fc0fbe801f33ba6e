//! Parses a request body, using memory of at most a few times its size.
//!
//! A `serde_json::Value` takes over 70 bytes for the two bytes of `1,`. So token ids go straight into lists of `u32`,
//! and all other values are counted against a limit as they are read.

use crate::error::ApiError;
use crate::params::{Api, MOST_CHOICES};
use crate::prompts::too_long;
use axum::http::StatusCode;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use std::fmt;

/// The most JSON values in a body, not counting its `prompt`. A plain message has three.
const MOST_VALUES: usize = 1 << 17;

/// The field `prompt` of a completion, or an item of it.
#[derive(Default)]
pub enum Given {
    Id(u32),
    Text(String),
    Ids(Vec<u32>),
    /// At most [`MOST_CHOICES`] items, none of which is a list of this kind.
    Several(Vec<Given>),
    /// Absent, or not a valid form of prompt.
    #[default]
    Other,
}

/// Returns a body's fields, and a completion's `prompt` separately. Token ids are refused as soon as they exceed
/// `context`.
pub fn parse(bytes: &[u8], api: Api, context: usize) -> Result<(Map<String, Value>, Given), ApiError> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut limits = Limits { api, context, field: String::new(), values: 0, refusal: None };
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let parsed = json.deserialize_map(Fields(&mut limits)).and_then(|fields| json.end().map(|()| fields));
    parsed.map_err(|error| {
        let message = format!("the body is not a JSON object: {:.200}", error.to_string());
        limits.refusal.unwrap_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, message))
    })
}

struct Limits {
    api: Api,
    context: usize,
    /// The field that is being read.
    field: String,
    values: usize,
    refusal: Option<ApiError>,
}

impl Limits {
    /// Records the refusal. The returned error serves only to stop the parser.
    fn refuse<E: de::Error>(&mut self, refusal: ApiError) -> E {
        self.refusal = Some(refusal);
        E::custom("refused")
    }
}

struct Fields<'a>(&'a mut Limits);

impl<'de> Visitor<'de> for Fields<'_> {
    type Value = (Map<String, Value>, Given);

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (Fields(limits), mut fields, mut prompt) = (self, Map::new(), Given::Other);
        while let Some(name) = map.next_key::<String>()? {
            if limits.api == Api::Completions && name == "prompt" {
                prompt = map.next_value_seed(PromptAt { limits, depth: 0 })?;
            } else {
                limits.field = format!("{name:.100}");
                fields.insert(name, map.next_value_seed(Counted(limits))?);
            }
        }
        Ok((fields, prompt))
    }
}

/// Reads any value.
struct Counted<'a>(&'a mut Limits);

impl<'de> DeserializeSeed<'de> for Counted<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.0.values += 1;
        if self.0.values > MOST_VALUES {
            let field = &self.0.field;
            let message = format!("`{field}` takes the body past the limit of {MOST_VALUES} JSON values");
            let refusal = ApiError::bad(field, message);
            return Err(self.0.refuse(refusal));
        }
        deserializer.deserialize_any(self)
    }
}

/// Writes a visitor's methods for values that hold no others.
macro_rules! leaves {
    ($($method:ident($($name:tt: $kind:ty)?) => $value:expr,)*) => {$(
        fn $method<E>(self $(, $name: $kind)?) -> Result<Self::Value, E> {
            Ok($value)
        }
    )*};
}

impl<'de> Visitor<'de> for Counted<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    leaves! {
        visit_unit() => Value::Null,
        visit_bool(flag: bool) => flag.into(),
        visit_u64(number: u64) => number.into(),
        visit_i64(number: i64) => number.into(),
        visit_f64(number: f64) => number.into(),
        visit_str(text: &str) => text.into(),
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element_seed(Counted(self.0)).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(name) = map.next_key()? {
            object.insert(name, map.next_value_seed(Counted(self.0))?);
        }
        Ok(object.into())
    }
}

/// Reads `prompt`, or what lies within `depth` of its lists.
struct PromptAt<'a> {
    limits: &'a mut Limits,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for PromptAt<'_> {
    type Value = Given;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Given, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for PromptAt<'_> {
    type Value = Given;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    leaves! {
        visit_unit() => Given::Other,
        visit_bool(_: bool) => Given::Other,
        visit_u64(id: u64) => id.try_into().map_or(Given::Other, Given::Id),
        visit_i64(_: i64) => Given::Other,
        visit_f64(id: f64) => if f64::from(id as u32) == id { Given::Id(id as u32) } else { Given::Other },
        visit_str(text: &str) => Given::Text(text.into()),
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Given, A::Error> {
        let (PromptAt { limits, depth }, mut ids, mut several) = (self, Vec::new(), Vec::new());
        while let Some(item) = list.next_element_seed(PromptAt { limits, depth: depth + 1 })? {
            match item {
                Given::Id(_) if ids.len() == limits.context => {
                    let message = format!("the prompt has more tokens than the context of {}", limits.context);
                    return Err(limits.refuse(too_long(limits.api, message)));
                }
                Given::Id(id) if several.is_empty() => ids.push(id),
                Given::Text(_) | Given::Ids(_) if depth == 0 && ids.is_empty() && several.len() < MOST_CHOICES => {
                    several.push(item);
                }
                _ => return IgnoredAny.visit_seq(list).map(|_| Given::Other),
            }
        }
        Ok(if several.is_empty() { Given::Ids(ids) } else { Given::Several(several) })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Given, A::Error> {
        IgnoredAny.visit_map(map).map(|_| Given::Other)
    }
}
