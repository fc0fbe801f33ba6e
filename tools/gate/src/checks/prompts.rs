//! `prompts/*`: holds the answers to a profile's own prompts to floors.

use crate::client::{Answer, Asked};
use crate::gate::{Finding, Stop};
use crate::profile::{Call, Checked, Floors, Profile, Prompt, Tool};
use serde_json::{Map, Value, json};

struct Test {
    name: &'static str,
    applies: fn(&Prompt) -> bool,
    run: fn(&Prompt, &Answer) -> Result<(), String>,
    floor: fn(&Floors) -> f64,
}

const TESTS: [Test; 4] = [
    Test {
        name: "prompts/json",
        applies: |it| it.json,
        run: |_, it| parsed(&it.text).map(drop),
        floor: |it| it.json.0,
    },
    Test { name: "prompts/contains", applies: |it| !it.contains.is_empty(), run: contains, floor: |it| it.contains.0 },
    Test { name: "prompts/schema", applies: |it| it.schema.is_some(), run: fits_schema, floor: |it| it.schema.0 },
    Test { name: "prompts/tools", applies: |it| it.calls.is_some(), run: makes_calls, floor: |it| it.tools.0 },
];

pub fn names(profile: &Profile) -> impl Iterator<Item = &'static str> {
    TESTS.into_iter().filter(|test| profile.prompt.iter().any(test.applies)).map(|test| test.name)
}

pub fn request(prompt: &Prompt) -> Asked {
    let mut fields = Map::new();
    if let Some(Checked(schema)) = &prompt.schema {
        let named = json!({ "name": "answer", "schema": schema.json() });
        fields.insert("response_format".into(), json!({ "type": "json_schema", "json_schema": named }));
    }
    let offer = |Tool { name, description, parameters }: &Tool| {
        let function = json!({ "name": name, "description": description, "parameters": parameters.0.json() });
        json!({ "type": "function", "function": function })
    };
    if !prompt.tools.is_empty() {
        fields.insert("tools".into(), prompt.tools.iter().map(offer).collect());
    }
    (prompt.text.clone(), fields)
}

/// `name` is one of the profile's [`names`].
pub fn judge(name: &str, profile: &Profile, answers: &[Answer]) -> Finding {
    let test = TESTS.iter().find(|test| test.name == name).expect("it is one of the names");
    let tested = (1..).zip(profile.prompt.iter().zip(answers)).filter(|(_, (prompt, _))| (test.applies)(prompt));
    let faults: Vec<_> = tested
        .map(|(number, (prompt, answer)): (u32, _)| {
            let start: String = answer.text.chars().take(200).collect();
            (test.run)(prompt, answer).err().map(|why| format!("; the answer to prompt {number} {why}: {start:?}"))
        })
        .collect();
    let (good, all, floor) =
        (faults.iter().filter(|it| it.is_none()).count(), faults.len(), (test.floor)(&profile.floors));
    let first = faults.into_iter().flatten().next().unwrap_or_default();
    let said = format!("{good} of {all} answers are good, and the floor is {floor}{first}");
    if good as f64 / all as f64 >= floor { Ok(said) } else { Err(Stop::Failed(said)) }
}

fn parsed(text: &str) -> Result<Value, String> {
    serde_json::from_str(text).map_err(|error| format!("is not JSON ({error})"))
}

fn contains(prompt: &Prompt, answer: &Answer) -> Result<(), String> {
    let missing = prompt.contains.iter().find(|wanted| !answer.text.contains(*wanted));
    missing.map_or(Ok(()), |wanted| Err(format!("lacks {wanted:?}")))
}

fn fits_schema(prompt: &Prompt, answer: &Answer) -> Result<(), String> {
    let value = parsed(&answer.text)?;
    prompt.schema.iter().all(|it| it.0.accepts(&value)).then_some(()).ok_or("does not fit its schema".into())
}

fn makes_calls(prompt: &Prompt, answer: &Answer) -> Result<(), String> {
    let mut made = Vec::new();
    for [name, arguments] in answer.calls.values() {
        let tool = prompt.tools.iter().find(|tool| tool.name == *name);
        let fitting = parsed(arguments).ok().filter(|it| tool.is_some_and(|tool| tool.parameters.0.accepts(it)));
        made.push((name, fitting.ok_or(format!("has the call {name:.100}({arguments:.200}), which fits no tool"))?));
    }
    // The most specific expectations take their calls first.
    let mut expected: Vec<_> = prompt.calls.iter().flatten().collect();
    expected.sort_by_key(|call| std::cmp::Reverse(call.arguments.len()));
    let is_same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
    for Call { name, arguments } in expected {
        let has_all = |given: &Value| arguments.iter().all(|(key, value)| is_same(value, &given[key]));
        let place = made.iter().position(|(own, given)| *own == name && has_all(given));
        made.remove(place.ok_or_else(|| format!("lacks the call {name}({})", json!(arguments)))?);
    }
    made.first().map_or(Ok(()), |(name, _)| Err(format!("has a call of {name} that is not expected")))
}
