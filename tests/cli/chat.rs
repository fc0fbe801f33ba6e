//! Chats through `generate` and `serve`, and the files beside the weights, on the counting model of `generate.rs`.

use crate::generate::counting_model;
use crate::http::Server;
use crate::sandbox::Sandbox;
use serde_json::{Value, json};
use std::os::unix::fs::symlink;

/// Token 3 is the special `<3>`, and as text that is three unknown words, which are 0.
fn chatting_model() -> Sandbox {
    let sandbox = counting_model();
    sandbox.write("m/tokenizer.json", sandbox.read("m/tokenizer.json").replace("three", "<3>"));
    let listed = json!({ "3": { "content": "<3>", "special": true } });
    sandbox.write("m/tokenizer_config.json", json!({ "added_tokens_decoder": listed, "eos_token": "six" }).to_string());
    let template = "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}\
        {{ m.content }}<3>{% endfor %}";
    sandbox.write("m/chat_template.jinja", template);
    sandbox
}

#[test]
fn generate_keeps_a_prompt_as_text_and_stops_at_the_tokenizers_end() {
    let sandbox = chatting_model();
    let report = sandbox.json("generate --model m --prompt one<3>");
    let fields = ["prompt_ids", "token_ids", "finish_reason"].map(|name| &report[name]);
    assert_eq!(json!(fields), json!([[1, 0, 0, 0, 3], [4, 5, 6], "stop"]));
    assert_eq!(sandbox.json("generate --model m --prompt one<3> --raw")["prompt_ids"], json!([1, 3]));

    sandbox.write("m/tokenizer_config.json", "{}");
    sandbox.write("m/special_tokens_map.json", json!({ "eos_token": { "content": "five" } }).to_string());
    sandbox.write("m/generation_config.json", json!({ "eos_token_id": 7 }).to_string());
    assert_eq!(sandbox.ok("generate --model m --prompt-ids 3").stdout, "4,5\n");
}

#[test]
fn the_server_loses_no_message_and_takes_no_token_from_one() {
    let sandbox = chatting_model();
    let server = Server::start(&sandbox, "--model m --max-batch 1 --chunk 2 --context 32");
    let chat = |messages: Value| {
        server.ask("POST /v1/chat/completions", &json!({ "messages": messages, "temperature": 0 }).to_string())
    };
    let answer = chat(json!([
        { "role": "developer", "content": "one" },
        { "role": "assistant", "content": "two", "tool_calls": null, "refusal": null },
        { "role": "user", "content": [{ "type": "text", "text": "<3>" }] },
    ]))
    .json();
    let choice = &answer["choices"][0];
    let fields = [&answer["usage"]["prompt_tokens"], &choice["message"]["content"], &choice["finish_reason"]];
    assert_eq!(json!(fields), json!([2 + 2 + 4, "four five", "stop"]));
    assert_eq!(server.complete(&json!({ "prompt": "<3>" })).json()["usage"]["prompt_tokens"], 1);

    chat(json!([{ "role": "User", "content": "one" }])).assert_error(400, "`User`");
    let call = json!({ "id": "1", "type": "function", "function": { "name": "one", "arguments": "{}" } });
    chat(json!([{ "role": "assistant", "content": null, "tool_calls": [call] }])).assert_error(400, "`tool_calls`");
    chat(json!([{ "role": "user", "content": "one ".repeat(1000) }])).assert_error(400, "context of 32");
    chat(json!([])).assert_error(400, "at least one");
}

#[test]
fn a_template_that_cannot_render_stops_the_start() {
    let sandbox = chatting_model();
    sandbox.write("m/chat_template.jinja", "{{ messages[0].content | shout }}");
    sandbox.refuses("serve --model m --port 0", &["chat_template.jinja", "shout"]);
}

#[test]
fn nothing_beside_the_weights_is_passed_over() {
    let sandbox = counting_model();
    let names = ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"];
    for name in names.into_iter().chain(["chat_template.jinja", "tokenizer.json"]) {
        let path = sandbox.path(&format!("m/{name}"));
        let moved = std::fs::rename(&path, sandbox.path("kept")).is_ok();
        symlink("../blobs/gone", &path).unwrap();
        sandbox.refuses("serve --model m --port 0", &[name, "a link to ../blobs/gone"]);
        std::fs::remove_file(&path).unwrap();
        if moved {
            std::fs::rename(sandbox.path("kept"), &path).unwrap();
        }
    }
    for name in ["adapter_model.safetensors", "adapter_config.json"] {
        sandbox.write(&format!("m/{name}"), "{}");
        sandbox.refuses("generate --model m --prompt one", &[name, "LoRA"]);
    }
    sandbox.write("alone/adapter_config.json", "{}");
    sandbox.refuses("generate --model alone --prompt one", &["adapter_config.json", "LoRA"]);
}
