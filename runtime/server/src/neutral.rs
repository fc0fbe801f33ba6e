//! Fields of OpenAI's, vLLM's and SGLang's requests that this server does not implement, and the values at which they
//! have no effect and so are accepted.

use crate::params::Api;
use serde_json::{Value, json};

/// Whether a request for `n` choices would get the same answer without this field.
pub fn is_neutral(name: &str, value: &Value, api: Api, n: usize) -> bool {
    let is = |number: usize| value.as_f64() == Some(number as f64);
    match name {
        _ if value.is_null() => true,

        // Labels, and hints about speed or price.
        "metadata"
        | "request_id"
        | "rid"
        | "session_id"
        | "custom_labels"
        | "service_tier"
        | "prediction"
        | "prompt_cache_retention"
        | "prompt_cache_options"
        | "stream_interval" => true,
        // Options of features that are refused where a request turns them on.
        "parallel_tool_calls"
        | "truncation_side"
        | "stream_reasoning"
        | "return_mm_kwargs"
        | "early_stopping"
        | "return_flat_raw_top_logprobs_b64"
        | "guided_decoding_backend" => true,
        // Clients send these by default. No space is ever added, and a completion's reasoning is never split off.
        "spaces_between_special_tokens" | "separate_reasoning" => value.is_boolean(),

        "priority" | "top_logprobs" | "routed_experts_prompt_start" | "routed_experts_start_len" => is(0),
        "length_penalty" | "typical_p" => is(1),
        "best_of" => is(1) || is(n),
        "thinking_token_budget" => value.as_f64() == Some(-1.0),

        "store"
        | "echo"
        | "use_beam_search"
        | "include_stop_str_in_output"
        | "no_stop_trim"
        | "watermarking"
        | "continue_final_message"
        | "use_audio_in_video"
        | "disagg_local_prefill" => *value == false,
        // Each of these adds something to the response.
        _ if name.starts_with("return_") => *value == false,
        "add_generation_prompt" | "include_reasoning" => *value == true,
        // In a chat, the template has already written the special tokens.
        "add_special_tokens" => *value == (api == Api::Completions),

        "tools" | "functions" | "documents" | "stop_regex" | "bad_words" | "logits_processors" => *value == json!([]),
        "chat_template_kwargs"
        | "mm_processor_kwargs"
        | "media_io_kwargs"
        | "vllm_xargs"
        | "kv_transfer_params"
        | "ec_transfer_params"
        | "custom_params"
        | "session_params"
        | "images_config"
        | "video_config"
        | "extra_body" => *value == json!({}),
        "suffix" => *value == "",

        // With no tools, there is nothing to choose.
        "tool_choice" | "function_call" => *value == "none" || *value == "auto",
        "verbosity" => *value == "medium",
        "modalities" => *value == json!(["text"]),
        "response_format" => value.as_object().is_some_and(|format| {
            value["type"] == "text" && format.iter().all(|(key, value)| key == "type" || value.is_null())
        }),
        _ => false,
    }
}
