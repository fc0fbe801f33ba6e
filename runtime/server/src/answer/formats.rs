//! How each family of models marks its tool calls and its reasoning, and which of those a chat template uses.

use super::cursor::{Cursor, Read};
use super::{Call, json_calls, tagged_calls};
use crate::tools::Tools;
use tilewright_engine::ChatTemplate;

#[derive(Clone, Copy)]
pub struct CallFormat {
    pub name: &'static str,
    /// A template that writes this has the format.
    sign: &'static str,
    /// Any of these starts a block of calls.
    pub openers: &'static [&'static str],
    /// Whether a block at the very start of the answer needs no opener.
    pub may_be_bare: bool,
    /// What comes before the first call, between two calls, and after the last. Without it, a block is one call.
    pub list: Option<[&'static str; 3]>,
    pub read: fn(&mut Cursor, &Tools) -> Read<Call>,
    /// Its other markers that may be special tokens.
    pub inner: &'static str,
    /// Whether the template takes back a message with several calls.
    pub is_parallel: bool,
    /// Whether the template insists on ids of nine letters or digits.
    pub has_short_ids: bool,
}

const JSON_LIST: CallFormat = CallFormat {
    name: "",
    sign: "",
    openers: &[],
    may_be_bare: false,
    list: Some(["[", ",", "]"]),
    read: json_calls::object,
    inner: "",
    is_parallel: true,
    has_short_ids: false,
};

const HERMES: CallFormat = CallFormat {
    name: "hermes",
    sign: "<tool_call>",
    openers: &["<tool_call>"],
    list: None,
    read: json_calls::hermes,
    inner: "</tool_call>",
    ..JSON_LIST
};

const MISTRAL: CallFormat =
    CallFormat { name: "mistral", sign: "[TOOL_CALLS]", openers: &["[TOOL_CALLS]"], has_short_ids: true, ..JSON_LIST };

/// gpt-oss's format, in which a header says what each message is. The reader handles it by itself.
const CHANNELS: &str = "gpt_oss";
const CHANNEL_TOKENS: &str = "<|start|><|channel|><|constrain|><|message|><|end|><|call|><|return|>";

/// The first whose sign a template has is chosen.
pub(super) static CALL_FORMATS: [CallFormat; 14] = [
    CallFormat {
        name: "minimax_m3",
        sign: "]<]minimax[>[",
        openers: &["]<]minimax[>[<tool_call>"],
        list: Some(["", "", "]<]minimax[>[</tool_call>"]),
        read: tagged_calls::minimax_m3,
        ..JSON_LIST
    },
    CallFormat {
        name: "minimax_m2",
        sign: "<minimax:tool_call>",
        openers: &["<minimax:tool_call>"],
        list: Some(["", "", "</minimax:tool_call>"]),
        read: tagged_calls::minimax_m2,
        ..JSON_LIST
    },
    // These two differ only in the line feeds around a value, which the template's trial call shows.
    CallFormat { name: "mimo", sign: "<parameter=to>one", read: tagged_calls::mimo, ..HERMES },
    CallFormat { name: "qwen3_xml", sign: "<parameter=", read: tagged_calls::qwen, ..HERMES },
    CallFormat { name: CHANNELS, sign: "<|channel|>", is_parallel: false, ..JSON_LIST },
    CallFormat {
        name: "gemma4",
        sign: "<|tool_call>",
        openers: &["<|tool_call>"],
        read: tagged_calls::gemma,
        inner: "<tool_call|><|\"|>",
        ..HERMES
    },
    CallFormat {
        name: "deepseek_v3",
        sign: "<｜tool▁calls▁begin｜>",
        openers: &["<｜tool▁calls▁begin｜>"],
        list: Some(["", "", "<｜tool▁calls▁end｜>"]),
        read: json_calls::deepseek,
        inner: "<｜tool▁call▁begin｜><｜tool▁sep｜><｜tool▁call▁end｜>",
        ..JSON_LIST
    },
    CallFormat {
        name: "kimi_k2",
        sign: "<|tool_calls_section_begin|>",
        openers: &["<|tool_calls_section_begin|>"],
        list: Some(["", "", "<|tool_calls_section_end|>"]),
        read: json_calls::kimi,
        inner: "<|tool_call_begin|><|tool_call_argument_begin|><|tool_call_end|>",
        ..JSON_LIST
    },
    CallFormat {
        name: "granite",
        sign: "<|tool_call|>",
        openers: &["<|tool_call|>", "<tool_call>"],
        may_be_bare: true,
        ..JSON_LIST
    },
    CallFormat {
        name: "nemotron",
        sign: "<TOOLCALL>",
        openers: &["<TOOLCALL>"],
        list: Some(["[", ",", "]</TOOLCALL>"]),
        ..JSON_LIST
    },
    CallFormat {
        name: "mistral_v11",
        sign: "[ARGS]",
        list: None,
        read: json_calls::mistral,
        inner: "[CALL_ID][ARGS]",
        ..MISTRAL
    },
    MISTRAL,
    HERMES,
    CallFormat {
        name: "llama3_json",
        sign: "ipython",
        openers: &["<|python_tag|>"],
        may_be_bare: true,
        list: None,
        is_parallel: false,
        ..JSON_LIST
    },
];

impl CallFormat {
    pub fn has_channels(&self) -> bool {
        self.name == CHANNELS
    }

    /// The form in which a grammar makes a model write its calls: its own opener, and then a JSON list.
    pub fn listed(self) -> CallFormat {
        CallFormat { may_be_bare: !self.has_channels(), list: JSON_LIST.list, read: JSON_LIST.read, ..self }
    }
}

#[derive(Clone, Copy)]
pub struct ReasoningFormat {
    pub name: &'static str,
    sign: &'static str,
    pub open: &'static str,
    pub close: &'static str,
}

const GPT_OSS: ReasoningFormat =
    ReasoningFormat { name: CHANNELS, sign: "<|channel|>", open: "<|channel|>analysis<|message|>", close: "<|end|>" };

pub(super) static REASONING_FORMATS: [ReasoningFormat; 5] = [
    ReasoningFormat { name: "minimax_m3", sign: "</mm:think>", open: "<mm:think>", close: "</mm:think>" },
    GPT_OSS,
    ReasoningFormat { name: "gemma4", sign: "<channel|>", open: "<|channel>thought", close: "<channel|>" },
    ReasoningFormat { name: "mistral", sign: "[THINK]", open: "[THINK]", close: "[/THINK]" },
    ReasoningFormat { name: "think", sign: "think>", open: "<think>", close: "</think>" },
];

/// The formats in which a model's answers are read.
#[derive(Clone, Copy, Default)]
pub struct Parsers {
    pub(crate) calls: Option<CallFormat>,
    pub(crate) reasoning: Option<ReasoningFormat>,
}

impl Parsers {
    pub fn tool_names() -> Vec<&'static str> {
        ["auto", "none"].into_iter().chain(CALL_FORMATS.iter().map(|it| it.name)).collect()
    }

    pub fn reasoning_names() -> Vec<&'static str> {
        ["auto", "none"].into_iter().chain(REASONING_FORMATS.iter().map(|it| it.name)).collect()
    }

    /// Takes the parsers of these names. `auto` takes the one whose markers the template writes.
    pub fn choose(template: Option<&ChatTemplate>, tools: &str, reasoning: &str) -> Parsers {
        let fits = |wanted: &str, name: &str, sign: &str| {
            wanted == name || (wanted == "auto" && template.is_some_and(|it| it.writes(sign)))
        };
        Parsers {
            calls: CALL_FORMATS.iter().find(|it| fits(tools, it.name, it.sign)).copied(),
            reasoning: REASONING_FORMATS.iter().find(|it| fits(reasoning, it.name, it.sign)).copied(),
        }
    }

    /// The names of the tool parser and the reasoning parser.
    pub fn names(&self) -> [&'static str; 2] {
        [self.calls.map(|it| it.name), self.reasoning.map(|it| it.name)].map(|name| name.unwrap_or("none"))
    }

    pub(crate) fn has_channels(&self) -> bool {
        self.names().contains(&CHANNELS)
    }

    /// The markers of reasoning. Calls in channels cannot be read without those.
    pub(crate) fn thinking(&self) -> Option<ReasoningFormat> {
        if self.has_channels() { Some(GPT_OSS) } else { self.reasoning }
    }

    /// Whether a special token with this text is part of a marker, and so must reach the reader.
    pub(crate) fn needs(&self, token: &str) -> bool {
        let calls =
            self.calls.iter().flat_map(|it| it.openers.iter().chain(it.list.iter().flatten()).chain([&it.inner]));
        let reasoning = self.reasoning.iter().flat_map(|it| [&it.open, &it.close]);
        calls.chain(reasoning).chain(self.has_channels().then_some(&CHANNEL_TOKENS)).any(|it| it.contains(token))
    }
}
