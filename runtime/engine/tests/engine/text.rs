//! Chat templates, and text that streams.

use crate::assert_refused;
use crate::tiny::Saved;
use serde_json::{Value, json};
use tilewright_engine::{ChatTemplate, Error, Tokenizer};

fn render(saved: &Saved) -> Result<Option<String>, Error> {
    let message = json!({ "role": "user", "content": " <b> & {{ x }} " });
    ChatTemplate::load(&saved.files)?.map(|template| template.render(&[message], &Default::default())).transpose()
}

fn with_template(template: impl Into<Value>) -> Saved {
    let saved = Saved::with_config(&json!({}));
    let settings = json!({ "chat_template": template.into(), "bos_token": { "content": "<s>" }, "eos_token": "</s>" });
    saved.write("tokenizer_config.json", settings);
    saved
}

#[test]
fn a_template_has_what_transformers_gives_it() {
    let check = |template: &str, text: &str| assert_eq!(render(&with_template(template)).unwrap().unwrap(), text);
    check("{{ bos_token + messages[0]['content'].strip() + eos_token }}", "<s><b> & {{ x }}</s>");
    check("  {% if add_generation_prompt %}\r\nyes\r\n  {% endif %}\r\nend\r\n", "yes\nend");
    check("{% if tools is none and not documents and 'a' not in controls %}plain{% endif %}", "plain");
    check("{% for m in messages * 2 %}{{ m.role }}{% break %}{% endfor %}", "user");
    check("{{ messages[0] | tojson }}", r#"{"role": "user", "content": " <b> & {{ x }} "}"#);
    check(
        "{{ {'z': ['é'], 'a': []} | tojson(indent=1, ensure_ascii=true, sort_keys=true) }}",
        "{\n \"a\": [],\n \"z\": [\n  \"\\u00e9\"\n ]\n}",
    );

    let date = render(&with_template("{{ strftime_now('%B %d, %Y') }}")).unwrap().unwrap();
    let days_ago = jiff::ZonedDateTime::now().date() - jiff::civil::Date::strptime("%B %d, %Y", &date).unwrap();
    assert!((0..=1).contains(&days_ago.get_days()), "{date}");
}

#[test]
fn a_template_is_found_where_transformers_saves_it() {
    let saved = with_template(json!([{ "name": "tool_use", "template": "a" }, { "name": "default", "template": "b" }]));
    assert_eq!(render(&saved).unwrap().unwrap(), "b");
    saved.write("chat_template.jinja", "\u{feff}c");
    assert_eq!(render(&saved).unwrap().unwrap(), "c");
    assert_eq!(render(&with_template(Value::Null)).unwrap(), None);
}

#[test]
fn a_template_that_fails_is_named() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for (template, message) in [
        (json!("{{ raise_exception('roles must alternate') }}"), "roles must alternate"),
        (json!("{% if %}"), "syntax error"),
        (json!(endless), "fuel"),
        (json!(3), "should be a string"),
    ] {
        assert_refused(render(&with_template(template)), &["tokenizer_config.json", message]);
    }
}

/// Token 256 is special and starts a text; the others are bytes. It was saved with truncation on.
fn byte_tokenizer() -> Tokenizer {
    let vocab: serde_json::Map<_, _> = (0..256).map(|byte| (format!("<0x{byte:02X}>"), json!(byte))).collect();
    let start = json!({ "id": 256, "content": "<s>", "special": true, "single_word": false, "lstrip": false,
        "rstrip": false, "normalized": false });
    let single =
        json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
    let tokenizer = json!({
        "added_tokens": [start],
        "truncation": { "max_length": 2, "strategy": "LongestFirst", "stride": 0 },
        "post_processor": { "type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": { "<s>": { "id": "<s>", "ids": [256], "tokens": ["<s>"] } } },
        "decoder": { "type": "ByteFallback" },
        "model": { "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": [] },
    });
    let saved = Saved::with_config(&json!({}));
    assert_refused(Tokenizer::load(&saved.files), &["has no tokenizer.json"]);
    saved.write("tokenizer.json", "{}");
    assert_refused(Tokenizer::load(&saved.files), &["tokenizer.json", "not a tokenizer"]);
    saved.write("tokenizer.json", tokenizer);
    Tokenizer::load(&saved.files).unwrap()
}

#[test]
fn a_prompt_is_never_cut_and_gets_one_start_token() {
    let tokenizer = byte_tokenizer();
    assert_eq!(tokenizer.encode("abc").unwrap(), [256, 97, 98, 99]);
    assert_eq!(tokenizer.encode_rendered("<s>abc").unwrap(), [256, 97, 98, 99]);
}

#[test]
fn text_streams_in_whole_characters() {
    let tokenizer = byte_tokenizer();
    let pieces = |ids: &[u32]| {
        let mut stream = tokenizer.stream(&[], true);
        let mut pieces: Vec<String> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
        pieces.push(stream.finish().unwrap());
        pieces
    };
    assert_eq!(pieces(&tokenizer.encode("é🏯!").unwrap()), ["", "", "é", "", "", "", "🏯", "!", ""]);
    assert_eq!(pieces(&[0xC3]), ["", "\u{FFFD}"]);
}

#[test]
fn a_stream_goes_on_from_its_prompt_and_may_keep_special_tokens() {
    let tokenizer = byte_tokenizer();
    for (skips_special, expected) in [(true, ["", "a", ""]), (false, ["<s>", "a", ""])] {
        let mut stream = tokenizer.stream(&tokenizer.encode("é🏯").unwrap(), skips_special);
        assert_eq!([stream.push(256).unwrap(), stream.push(97).unwrap(), stream.finish().unwrap()], expected);
    }
    assert_eq!([tokenizer.bytes(0xC3), tokenizer.bytes(256)], [&[0xC3][..], b"<s>"]);
}
