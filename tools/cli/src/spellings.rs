//! Suggests our spelling for a flag or a value that is written as vLLM has it.

use clap::error::{ContextKind, ContextValue};

const FLAGS: [(&str, &str); 22] = [
    ("--tensor-parallel-size", "--tp"),
    ("--max-model-len", "--context"),
    ("--max-num-seqs", "--max-batch"),
    ("--max-num-batched-tokens", "--chunk"),
    ("--gpu-memory-utilization", "--memory-share"),
    ("--num-gpu-blocks-override", "--kv-tokens"),
    ("--kv-cache-dtype", "--kv-format"),
    ("--quantization", "--quantize"),
    ("--served-model-name", "--served-name"),
    ("--tool-call-parser", "--tool-parser"),
    ("--enable-auto-tool-choice", "--tool-parser"),
    ("--enable-reasoning", "--reasoning-parser"),
    ("--enable-log-requests", "--request-log"),
    ("--load-format", "--dummy-weights"),
    ("--speculative-config", "--draft"),
    ("--speculative-model", "--draft"),
    ("--num-speculative-tokens", "--draft-depth"),
    ("--nnodes", "--nodes"),
    ("--node-rank", "--node"),
    ("--master-addr", "--meet"),
    ("--master-port", "--meet"),
    ("--shutdown-timeout", "--drain-timeout"),
];

/// The names of parsers.
const VALUES: [(&str, &str); 9] = [
    ("openai", "gpt_oss"),
    ("openai_gptoss", "gpt_oss"),
    ("qwen3_coder", "qwen3_xml"),
    ("deepseek_v31", "deepseek_v3"),
    ("deepseek_r1", "think"),
    ("deepseek_v3", "think"),
    ("qwen3", "think"),
    ("minimax_m2", "think"),
    ("kimi_k2", "think"),
];

/// Puts our spelling in place of clap's guess, if `command` has that flag or value.
pub fn suggest(error: &mut clap::Error, command: Option<&clap::Command>) {
    let ours = |kind, table: &[(&str, &'static str)]| {
        let given = error.get(kind)?.to_string().replace('_', "-");
        table.iter().find(|(theirs, _)| theirs.replace('_', "-") == given).map(|(_, ours)| *ours)
    };
    let has_flag =
        |flag: &&str| command.is_some_and(|it| it.get_arguments().any(|it| it.get_long() == Some(&flag[2..])));
    let has_value = |value: &&str| matches!(error.get(ContextKind::ValidValue), Some(ContextValue::Strings(all)) if all.iter().any(|it| it == value));
    if let Some(flag) = ours(ContextKind::InvalidArg, &FLAGS).filter(has_flag) {
        error.insert(ContextKind::SuggestedArg, ContextValue::String(flag.into()));
        error.remove(ContextKind::Usage);
    } else if let Some(value) = ours(ContextKind::InvalidValue, &VALUES).filter(has_value) {
        error.insert(ContextKind::SuggestedValue, ContextValue::String(value.into()));
    }
}
