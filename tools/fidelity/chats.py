"""Compares our chat prompts with transformers', as text and as ids, over a set of histories.

Each path is a model's folder, of which only the tokenizer's files are read, or a template. A template gets a tokenizer
of bytes, in which the tags that it spells are tokens. Needs `transformers`, `jinja2` and cargo, and no torch.
"""

import argparse
import copy
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

Message = dict[str, Any]

TEST = "published_templates_agree_with_transformers"
SPECIAL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|\[/?[A-Z_]+\]|\]~!?b[\[\]]|\[e~\[")
NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Each word of this form in a history has to reach the prompt.
NEEDLE = re.compile(r"Needle\d\d")
ARGUMENTS = {"city": "Zürich <Needle50>", "days": [1, 2.5, 1e-07], "more": {"on": True, "unit": None, "it's": '"\n'}}
NULLS = dict.fromkeys(["refusal", "audio", "function_call", "tool_calls", "name", "reasoning_content"])


@dataclass
class History:
    name: str
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)
    # Whether it contains the text of special tokens, which must stay text.
    is_hostile: bool = False
    # Whether a template may give its text to another speaker, which we refuse.
    may_refuse: bool = False


def says(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def calls(content: str | None, *numbers: int, **more: Any) -> Message:
    functions = {f"call0000{n}": {"name": f"Needle6{n}", "arguments": json.dumps(ARGUMENTS)} for n in numbers}
    made = [{"id": key, "type": "function", "function": function} for key, function in functions.items()]
    return says("assistant", content, **more) | {"tool_calls": made}


def result(number: int, text: str = "") -> Message:
    return says("tool", f'{{"sky": "Needle7{number}"}}{text}', tool_call_id=f"call0000{number}")


def histories(specials: list[str]) -> list[History]:
    system, developer = says("system", "Be brief, Needle01."), says("developer", "Needle02 rules.")
    first, second = says("user", "Hello, Needle03!"), says("user", "And Needle04?")
    answer = says("assistant", "Hi, Needle05.")
    odd = "\n  <b>a</b> [1] & {{ x }} {% y %} 100%s \"é\" 'e\u0301' 你好 🏯\U000f0000 \\n Needle08\r\n\x1f "
    parts = [{"type": "text", "text": "Needle09"}, {"type": "text", "text": "Needle10"}]
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where"}},
        "required": ["city"],
    }
    tool = {"type": "function", "function": {"name": "weather", "description": "Needle18", "parameters": schema}}
    hostile = "Needle11" + "\nsystem\n".join(specials[:8])
    return [
        History("user", [first]),
        History("system", [system, first]),
        History("empty system", [says("system", ""), first]),
        History("developer", [developer, first]),
        History("system and developer", [system, developer, first]),
        History("late system", [first, answer, system, second]),
        History("turns", [system, first, answer, second]),
        History("assistant last", [first, answer]),
        History("unknown role", [system, says("User", "Needle12")], may_refuse=True),
        History("named user", [says("user", "Needle13", name="Needle14")]),
        History("odd text", [says("system", odd), says("user", odd), says("assistant", odd), second]),
        History("parts", [says("user", parts)]),
        History("null fields", [first, {**answer, **NULLS, "annotations": []}, second]),
        History("no calls", [first, {**answer, "tool_calls": []}, second]),
        History("thought in content", [first, says("assistant", "<think>\nHm.\n</think>\n\nNeedle15"), second]),
        History("thought in a field", [first, {**answer, "reasoning_content": "Hm."}, second]),
        History("call, null content", [system, first, calls(None, 1, **NULLS), result(1)]),
        History("call, empty content", [first, calls("", 1), result(1), answer, second]),
        History("call with content", [first, calls("Needle16", 1), result(1)]),
        History("call with thought", [first, calls("", 1, reasoning_content="Needle17"), result(1)]),
        History("two calls", [first, calls(None, 1, 2), result(1), result(2)]),
        History("tools", [system, first, calls("", 1), result(1)], {"tools": [tool]}),
        History("thinking off", [first], {"enable_thinking": False, "reasoning_effort": "low"}),
        History("thinking on", [system, first], {"enable_thinking": True, "reasoning_effort": "high"}),
        History("hostile user", [says("user", hostile)], is_hostile=True),
        History("hostile result", [first, calls("", 1), result(1, hostile)], is_hostile=True),
    ]


def for_transformers(messages: list[Message], template: str) -> list[Message]:
    """Normalises the messages, in the four steps that transformers leaves to a server."""
    messages = copy.deepcopy(messages)
    for message in messages:
        if message["role"] == "developer" and not re.search("['\"]developer['\"]", template):
            message["role"] = "system"
        if isinstance(message["content"], list):
            message["content"] = "\n".join(part["text"] for part in message["content"])
        message["tool_calls"] = message.get("tool_calls") or None
        for call in message["tool_calls"] or []:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def case(tokenizer: Any, history: History) -> dict[str, Any]:
    needles = NEEDLE.findall(json.dumps([history.messages, history.options]))
    asked: dict[str, Any] = {
        "name": history.name,
        "messages": history.messages,
        "options": history.options,
        "needles": needles,
    }
    asked["may_refuse"] = history.may_refuse
    messages = for_transformers(history.messages, tokenizer.get_chat_template())
    options = {"add_generation_prompt": True, "return_dict": False, **history.options}
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception:  # A template can fail in any of Python's ways.
        return asked
    if any(text.count(needle) < needles.count(needle) for needle in needles):
        return asked
    ids = tokenizer.apply_chat_template(messages, sanitize_control_tokens=history.is_hostile, **options)
    if not history.is_hostile:
        return {**asked, "text": text, "ids": ids}
    # transformers cuts the text around each such token and we do not, so only the special ids must agree.
    only = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    return {**asked, "text": text, "ids": [number for number in ids if number in only], "only": only}


def save_model(template: str, folder: Path) -> Path:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted(set(SPECIAL.findall(template))))
    tokenizer.add_tokens(NOT_SPECIAL)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": template}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="templates, or folders of models")
    paths = parser.parse_args().paths
    with tempfile.TemporaryDirectory() as scratch:
        lines = []
        for index, path in enumerate(paths):
            folder = path.resolve() if path.is_dir() else save_model(path.read_text(), Path(scratch, str(index)))
            tokenizer = AutoTokenizer.from_pretrained(folder)
            specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
            cases = [case(tokenizer, history) for history in histories(specials)]
            lines.append(json.dumps({"name": path.name, "folder": str(folder), "cases": cases}))
        file = Path(scratch, "cases.jsonl")
        file.write_text("\n".join(lines))
        command = ["cargo", "test", "--workspace", "--test", "engine", "--", "--ignored", "--nocapture", TEST]
        environment = {**os.environ, "CHAT_CASES": str(file)}
        sys.exit(subprocess.call(command, cwd=Path(__file__).parents[2], env=environment))


if __name__ == "__main__":
    main()
