//! Tokenizers, and text that streams.

use crate::assert_refused;
use crate::tiny::Saved;
use serde_json::{Value, json};
use tilewright_engine::Tokenizer;

/// Token 256 is special and starts a text; the others are bytes. It was saved with truncation on.
pub fn byte_tokenizer_json() -> Value {
    let vocab: serde_json::Map<_, _> = (0..256).map(|byte| (format!("<0x{byte:02X}>"), json!(byte))).collect();
    let start = json!({ "id": 256, "content": "<s>", "special": true, "single_word": false, "lstrip": false,
        "rstrip": false, "normalized": false });
    let single =
        json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
    json!({
        "added_tokens": [start],
        "truncation": { "max_length": 2, "strategy": "LongestFirst", "stride": 0 },
        "post_processor": { "type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": { "<s>": { "id": "<s>", "ids": [256], "tokens": ["<s>"] } } },
        "decoder": { "type": "ByteFallback" },
        "model": { "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": [] },
    })
}

pub fn byte_tokenizer() -> Tokenizer {
    let saved = Saved::with_config(&json!({}));
    assert_refused(Tokenizer::load(&saved.files), &["has no tokenizer.json"]);
    saved.write("tokenizer.json", "{}");
    assert_refused(Tokenizer::load(&saved.files), &["tokenizer.json", "not a tokenizer"]);
    saved.write("tokenizer.json", byte_tokenizer_json());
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
    assert_eq!(pieces(&[97, 0xC3]), ["a", "", "\u{FFFD}"]);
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

#[test]
fn tokens_that_only_the_other_files_list_get_transformers_ids() {
    let ids = |files: &[(&str, Value)], text: &str| {
        let saved = Saved::with_config(&json!({}));
        saved.write("tokenizer.json", byte_tokenizer_json());
        files.iter().for_each(|(name, value)| saved.write(name, value));
        Tokenizer::load(&saved.files).and_then(|tokenizer| tokenizer.encode_rendered(text))
    };
    let (settings, map) = ("tokenizer_config.json", "special_tokens_map.json");
    let listed = json!({
        "added_tokens_decoder": {
            "258": { "content": "<b>", "special": false },
            "257": { "content": "<a>", "special": true, "lstrip": true },
            "256": { "content": "<s>", "special": true, "rstrip": true },
        },
        "additional_special_tokens": ["<d>"],
        "pad_token": { "content": "<c>" },
    });
    assert_eq!(ids(&[(settings, listed.clone())], "<s> x <a><b><c><d>").unwrap(), [256, 120, 257, 258, 259, 260]);

    let old = [(map, json!({ "eos_token": "<e>" })), ("added_tokens.json", json!({ "<g>": 258, "<f>": 257 }))];
    assert_eq!(ids(&old, "<e><f><g>").unwrap(), [259, 257, 258]);
    assert_eq!(ids(&[old[0].clone(), (settings, listed)], "<e>").unwrap(), [60, 101, 62]);

    let broken = json!({ "added_tokens_decoder": { "first": { "content": "<a>" } } });
    assert_refused(ids(&[(settings, broken)], ""), &[settings, "added_tokens_decoder"]);
    assert_refused(ids(&[(map, json!({ "eos_token": 2 }))], ""), &[map, "eos_token"]);
}
