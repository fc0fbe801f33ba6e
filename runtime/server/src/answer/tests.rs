use super::formats::{CALL_FORMATS, REASONING_FORMATS};
use super::{Opening, Parsers, Reader, Said};
use crate::params::{Api, Body};
use crate::tools::Tools;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use std::sync::Arc;

/// Each format's way to say `f(city="12", days=[1, 2])` and then `g()`. `§` stands for MiniMax-M3's prefix.
const SAMPLES: [(&str, &str); 15] = [
    (
        "minimax_m3",
        "§<tool_call>\n§<invoke name=\"f\">§<city>12§</city>§<days>§<item>1§</item>§<item>2§</item>§</days>§</invoke>\n\
         §<invoke name=\"g\">§</invoke>\n§</tool_call>",
    ),
    (
        "minimax_m2",
        "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"city\">12</parameter>\n\
         <parameter name=\"days\">[1, 2]</parameter>\n</invoke>\n<invoke name=\"g\">\n</invoke>\n</minimax:tool_call>",
    ),
    (
        "mimo",
        "<tool_call>\n<function=f>\n<parameter=city>12</parameter>\n<parameter=days>[1, 2]</parameter>\n</function>\n\
         </tool_call><tool_call><function=g></function></tool_call>",
    ),
    (
        "qwen3_xml",
        "<tool_call>\n<function=f>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n\
         </function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
    (
        "gpt_oss",
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"city\":\"12\",\"days\":[1,2]}<|call|>",
    ),
    ("gemma4", "<|tool_call>call:f{city:<|\"|>12<|\"|>,days:[1,2]}<tool_call|><|tool_call>call:g{}<tool_call|>"),
    (
        "deepseek_v3",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"city\": \"12\", \"days\": [1, 2]}\n```\
         <｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>\
         {\"city\": \"12\", \"days\": [1, 2]}<|tool_call_end|><|tool_call_begin|>functions.g:1\
         <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("granite", r#"<|tool_call|>[{"arguments": {"city": "12", "days": [1, 2]}, "name": "f"}, {"name": "g"}]"#),
    ("granite", r#" [{"name": "f", "arguments": {"city": "12", "days": [1, 2]}}, {"name": "g", "arguments": {}}]"#),
    (
        "nemotron",
        r#"<TOOLCALL>[{"name": "f", "arguments": {"city": "12", "days": [1, 2]}}, {"name": "g", "arguments": "{}"}]</TOOLCALL>"#,
    ),
    ("mistral_v11", r#"[TOOL_CALLS]f[ARGS]{"city": "12", "days": [1, 2]}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}"#),
    (
        "mistral",
        r#"[TOOL_CALLS] [{"name": "f", "arguments": {"city": "12", "days": [1, 2]}, "id": "a"}, {"name": "g"}]"#,
    ),
    (
        "hermes",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"city\": \"12\", \"days\": [1, 2]}}\n</tool_call>\n\
         <tool_call>{\"name\": \"g\", \"arguments\": {}}</tool_call>",
    ),
    ("llama3_json", r#"{"name": "f", "parameters": {"city": "12", "days": [1, 2]}}"#),
];

fn reader_with(calls: &str, reasoning: &str, opening: Opening, is_strict: bool) -> Reader {
    let properties = json!({
        "city": { "type": "string" },
        "days": { "anyOf": [{ "type": "array", "items": { "type": "integer" } }, { "type": "null" }] },
        "stop": { "$ref": "#/$defs/stop" },
    });
    let stop = json!({ "type": "object", "properties": { "item": { "type": "boolean" }, "code": { "enum": ["7"] } } });
    let parameters = json!({ "type": "object", "properties": properties, "$defs": { "stop": stop } });
    let functions = [json!({ "name": "f", "parameters": parameters, "strict": is_strict }), json!({ "name": "g" })];
    let body = json!({ "tools": functions.map(|it| json!({ "type": "function", "function": it })) });
    let tools = Tools::read(&mut Body::parse(body.to_string().as_bytes(), Api::Chat, 1).unwrap()).unwrap();
    Reader::new(Parsers::choose(None, calls, reasoning), Arc::new(tools), opening, false)
}

fn reader(calls: &str, reasoning: &str) -> Reader {
    reader_with(calls, reasoning, Opening::Turn, false)
}

fn spelled(text: &str) -> String {
    text.replace('§', "]<]minimax[>[")
}

fn read<'a>(reader: &Reader, pieces: impl IntoIterator<Item = &'a str>) -> Said {
    let (mut reader, mut said) = (reader.clone(), Said::default());
    pieces.into_iter().for_each(|piece| said.append(reader.push(piece)));
    said.append(reader.finish());
    said
}

/// Reads a text whole, and checks that it reads the same a character at a time.
fn whole(reader: &Reader, text: &str) -> Said {
    let text = spelled(text);
    let said = read(reader, [text.as_str()]);
    assert_eq!(read(reader, text.split_inclusive(|_| true)), said, "{text:?}");
    said
}

fn calls(said: &Said) -> Vec<Value> {
    said.calls.iter().map(|it| json!([it.name, serde_json::from_str::<Value>(&it.arguments).unwrap()])).collect()
}

#[test]
fn every_format_gives_its_calls_and_a_cut_text_gives_no_others() {
    assert!(CALL_FORMATS.iter().all(|format| SAMPLES.iter().any(|(name, _)| *name == format.name)));
    for (name, sample) in SAMPLES {
        let (reader, sample) = (reader(name, "none"), spelled(sample));
        let count = 1 + usize::from(reader.parsers.calls.unwrap().is_parallel);
        let expected = &[json!(["f", { "city": "12", "days": [1, 2] }]), json!(["g", {}])][..count];
        let said = whole(&reader, &sample);
        assert_eq!((&calls(&said)[..], said.content.as_str()), (expected, ""), "{name}");
        for (place, _) in sample.char_indices() {
            let (before, after) = sample.split_at(place);
            assert_eq!(read(&reader, [before, after]), said, "{name} at {place}");
            let cut = read(&reader, [before]);
            assert!(expected.starts_with(&calls(&cut)), "{before:?}");
            assert!(!cut.calls.is_empty() || cut.content == before || name == "gpt_oss", "{before:?}");
            assert!(cut.calls.is_empty() || before.contains('2'), "{before:?}");
        }
    }
}

#[test]
fn every_way_of_splitting_a_damaged_text_reads_the_same() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let (long, mut with_calls) = ("word ".repeat(70), 0);
    for ((name, sample), round) in SAMPLES.iter().flat_map(|it| (0..150).map(move |round| (it, round))) {
        let thinking = REASONING_FORMATS[round % REASONING_FORMATS.len()];
        let opening = [Opening::Turn, Opening::Reasoning, Opening::Content][round % 3];
        let (reader, sample) = (reader_with(name, thinking.name, opening, false), spelled(sample));
        let noise = [thinking.open, thinking.close, " ", "\n", "é", "\"", "\\", "-1.e", "}", "<", "]", &long, &sample];
        let mut text = [thinking.open, "Hm", thinking.close, &sample][random.random_range(0..4)..].concat();
        for _ in 0..random.random_range(0..4) {
            let start = text.floor_char_boundary(random.random_range(0..=text.len()));
            let end = text.floor_char_boundary(start + random.random_range(0..3));
            text.replace_range(start..end, noise[random.random_range(0..noise.len())]);
        }
        let said = whole(&reader, &text);
        with_calls += usize::from(!calls(&said).is_empty());
        for odds in [0.02, 0.1, 0.4] {
            assert_eq!(read(&reader, text.split_inclusive(|_| random.random_bool(odds))), said, "{name}: {text:?}");
        }
    }
    assert!((300..2000).contains(&with_calls), "{with_calls}");
}

#[test]
fn text_that_only_looks_like_a_call_stays_content() {
    for (name, text) in [
        ("hermes", "Write <tool_call> and then JSON. "),
        ("hermes", r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#),
        ("hermes", r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
        ("llama3_json", r#"{"name": "f", "age": 3}"#),
        ("llama3_json", r#"Like this: {"name": "g", "parameters": {}}"#),
        ("granite", "[1, 2] is a list"),
        ("mimo", "<tool_call><function=f><parameter=city><tool_call><function=g></function></tool_call>"),
        ("gemma4", &format!("<|tool_call>call:f{{a:{}{}}}<tool_call|>", "[".repeat(99), "]".repeat(99))),
    ] {
        assert_eq!(whole(&reader(name, "think"), text), Said { content: text.into(), ..Said::default() });
    }
}

#[test]
fn bare_values_get_the_types_of_the_schema() {
    let arguments = |name, text: &str| calls(&whole(&reader(name, "none"), text))[0][1].clone();
    let xml = "<tool_call><function=f><parameter=city>\n a</parameter>b \n</parameter><parameter=days>None</parameter>\
               <parameter=other>3</parameter></function></tool_call>";
    assert_eq!(arguments("mimo", xml), json!({ "city": "\n a</parameter>b \n", "days": null, "other": "3" }));
    assert_eq!(arguments("qwen3_xml", xml)["city"], " a</parameter>b ");
    let nested = "§<tool_call>§<invoke name=\"f\">§<stop>§<item>true§</item>§<code>7§</code>§</stop>§<days>§</days>\
                  §<city>§</city>§</invoke>§</tool_call>";
    assert_eq!(
        arguments("minimax_m3", nested),
        json!({ "stop": { "item": true, "code": "7" }, "days": [], "city": "" })
    );
}

#[test]
fn a_strict_tool_is_called_only_with_arguments_that_fit() {
    let reader = reader_with("llama3_json", "none", Opening::Turn, true);
    let count = |arguments: &str| whole(&reader, &format!(r#"{{"name": "f", "parameters": {arguments}}}"#)).calls.len();
    let fitting = r#"{"stop": {"code": "7", "item": false}, "days": null, "city": "é\n"}"#;
    assert_eq!(count(&json!({ "city": "word ".repeat(4000) }).to_string()), 1);
    assert_eq!([fitting, r#"{"city": 1}"#, r#"{"stop": {"code": "8"}}"#].map(count), [1, 0, 0]);
}

#[test]
fn reasoning_is_split_from_content() {
    let channels = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes";
    for (name, opening, text, reasoning, content) in [
        ("think", Opening::Turn, "<think>\nHm\n</think>\n\n  Yes </think> ", "Hm", "  Yes </think> "),
        ("think", Opening::Reasoning, "Hm</think>Yes", "Hm", "Yes"),
        ("think", Opening::Turn, " Say <think>", "", " Say <think>"),
        ("think", Opening::Turn, "<think>Hm </thi", "Hm </thi", ""),
        (
            "think",
            Opening::Turn,
            "<think><tool_call>{\"name\":\"g\"}</tool_call>",
            "<tool_call>{\"name\":\"g\"}</tool_call>",
            "",
        ),
        ("minimax_m3", Opening::Turn, "</mm:think>Yes", "", "Yes"),
        ("minimax_m3", Opening::Turn, "<mm:think>Hm</mm:think>Yes", "Hm", "Yes"),
        ("gemma4", Opening::Turn, "<|channel>thought\nHm<channel|>Yes", "Hm", "Yes"),
        ("mistral", Opening::Turn, "[THINK]Hm[/THINK]Yes", "Hm", "Yes"),
        ("gpt_oss", Opening::Turn, channels, "Hm", "Yes"),
        ("gpt_oss", Opening::Content, " more<|return|>", "", " more"),
    ] {
        let said = whole(&reader_with("hermes", name, opening, false), text);
        assert_eq!(said, Said { reasoning: reasoning.into(), content: content.into(), calls: Vec::new() });
    }
    let text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}";
    let said = whole(&reader("gpt_oss", "none"), text);
    assert_eq!((said.reasoning.as_str(), calls(&said)), ("Hm", vec![json!(["g", {}])]));
}
