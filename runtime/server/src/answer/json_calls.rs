//! The formats that write a call's arguments as JSON. The client gets that JSON as the model wrote it.

use super::Call;
use super::cursor::{Cursor, Miss, Read};
use crate::tools::Tools;
use serde_json::{Map, Value};

fn string(json: &str) -> Read<String> {
    serde_json::from_str(json).map_err(|_| Miss::Wrong)
}

/// `{"name": "f", "arguments": {...}}`, in any order. Llama calls the arguments `parameters`.
pub fn object(text: &mut Cursor, _: &Tools) -> Read<Call> {
    let (mut name, mut arguments) = (None, "{}".to_owned());
    text.expect("{")?;
    text.list("}", |text| {
        let key = string(text.json()?)?;
        text.expect(":")?;
        match key.as_str() {
            "name" => name = Some(string(text.json()?)?),
            "arguments" | "parameters" if Cursor(text.0).accept("\"")? => {
                arguments = string(text.json()?)?;
                serde_json::from_str::<Map<String, Value>>(&arguments).map_err(|_| Miss::Wrong)?;
            }
            "arguments" | "parameters" => arguments = text.json_object()?.into(),
            "id" | "type" => drop(text.json()?),
            _ => return Err(Miss::Wrong),
        }
        Ok(())
    })?;
    Ok(Call::new(&name.ok_or(Miss::Wrong)?, arguments))
}

pub fn hermes(text: &mut Cursor, tools: &Tools) -> Read<Call> {
    let call = object(text, tools)?;
    text.expect("</tool_call>").map(|()| call)
}

/// `f[ARGS]{...}`, with an optional `[CALL_ID]id` after the name.
pub fn mistral(text: &mut Cursor, _: &Tools) -> Read<Call> {
    let name = text.word(&['['])?;
    if text.accept("[CALL_ID]")? {
        text.word(&['['])?;
    }
    text.expect("[ARGS]")?;
    Ok(Call::new(name, text.json_object()?.into()))
}

/// V3.1 has the name before the separator. V3 and R1 have `function` there, and then the name and a block of code.
pub fn deepseek(text: &mut Cursor, _: &Tools) -> Read<Call> {
    text.expect("<｜tool▁call▁begin｜>")?;
    let first = text.name("<｜tool▁sep｜>")?;
    let call = if Cursor(text.0).accept("{")? {
        Call::new(first, text.json_object()?.into())
    } else {
        let call = Call::new(text.name("```json")?, text.json_object()?.into());
        text.expect("```").map(|()| call)?
    };
    text.expect("<｜tool▁call▁end｜>").map(|()| call)
}

/// The name is within the call's id, as in `functions.f:0`. The template needs that id back.
pub fn kimi(text: &mut Cursor, _: &Tools) -> Read<Call> {
    text.expect("<|tool_call_begin|>")?;
    let id = text.name("<|tool_call_argument_begin|>")?;
    let (name, _) = id.strip_prefix("functions.").unwrap_or(id).rsplit_once(':').ok_or(Miss::Wrong)?;
    let call = Call { id: Some(id.into()), ..Call::new(name, text.json_object()?.into()) };
    text.expect("<|tool_call_end|>").map(|()| call)
}
