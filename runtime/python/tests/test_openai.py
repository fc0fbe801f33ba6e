"""The server as agents use it, through the official client.

The templates end the prompt with the last character of the last message, which picks the script that the model recites.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic
import pytest
from scripted_model import serving, write_model

HERMES = """
{%- if tools %}<|turn|>Call these within <tool_call> tags: {{ tools | tojson }}{% endif %}
{%- for it in messages %}<|turn|>{{ it.role }}:
{%- if it.reasoning_content %}<think>{{ it.reasoning_content }}</think>{% endif %}{{ it.content }}
{%- for call in it.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|stop|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>{{ messages[-1].content[-1] }}{% endif %}"""
SCRIPTS = {
    "A": [
        *[
            "<think>",
            "Two ",
            "cities.",
            "</think>",
            "\n\nLooking.\n<tool",
            '_call>{"name": "wea',
            'ther", "arguments": ',
        ],
        *['{"city": "Tromsø"}}</tool_', "call>\n<", 'tool_call>{"name": "weather", "arguments": {"city": "Rome"}}'],
        "</tool_call>",
    ],
    "B": ["It is ", "<|noise|>", "sunny."],
    "C": ['<tool_call>{"name": "other", "arguments": {}}</tool_call>'],
    "D": ["more"],
}

# Like Granite 3's, it offers tools and has no place for a call.
GRANITE = """
{%- if tools %}Answer with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}
{%- for it in messages %}{{ it.role + ':' + it.content }}<|stop|>{% endfor %}{{ messages[-1].content[-1] }}"""

# Like DeepSeek's, it offers no tools, and takes a call's arguments as text.
BEGIN = "<\uff5ctool▁calls▁begin\uff5c>"
DEEPSEEK = """
{%- for it in messages %}{{ it.role + ':' + (it.content or '') }}
{%- for call in it.tool_calls or [] %}{{ 'BEGIN' + call.function.name + call.function.arguments }}{% endfor %}
{%- endfor %}""".replace("BEGIN", BEGIN)

CHANNELS = """
{%- for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}
{%- for it in messages %}<|start|>{{ it.role }}<|channel|>final<|message|>{{ it.content }}<|end|>{% endfor %}
{{- messages[-1].content[-1] }}"""


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Tromsø", "Rome"]


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=2, max_length=3)
    days: int = pydantic.Field(ge=3, le=40)
    note: str = pydantic.Field(max_length=5)


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": Place.model_json_schema()}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def client(folder: Path) -> Iterator[openai.OpenAI]:
    write_model(folder, HERMES, ["<|turn|>", "<|noise|>", "<think>", "</think>"], SCRIPTS)
    with serving(folder, "--request-log", str(folder / "log"), "--api-key", "key", "--draft", "ngram") as url:
        yield connect(url)


def connect(url: str) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="key", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def user(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def ask(client: openai.OpenAI, messages: list[Any], **fields: Any) -> Any:
    """The first choice, which must be the same when it is streamed."""
    fields = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 200} | fields
    whole = client.chat.completions.create(**fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, **fields):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices[0]
    assert summary(streamed) == summary(whole)
    return whole


def summary(choice: Any) -> tuple[str, str, list[tuple[str, Any]], str]:
    message = choice.message
    calls = [(it.function.name, json.loads(it.function.arguments)) for it in message.tool_calls or []]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


def post(client: openai.OpenAI, route: str, **body: Any) -> Any:
    return client.post(str(client.base_url.join(route)), body=body, cast_to=object)


def prompt_of(client: openai.OpenAI, **body: Any) -> str:
    return str(post(client, "/detokenize", tokens=post(client, "/tokenize", **body)["tokens"])["prompt"])


def test_a_tool_conversation(client: openai.OpenAI) -> None:
    calls = [("weather", {"city": "Tromsø"}), ("weather", {"city": "Rome"})]
    first = ask(client, user("A"), tools=[WEATHER])
    assert summary(first) == ("Two cities.", "Looking.", calls, "tool_calls")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "B"} for call in first.message.tool_calls]
    assert results[0] != results[1]
    history = [*user("A"), first.message.model_dump(), *results]
    assert summary(ask(client, history, tools=[WEATHER])) == ("", "It is sunny.", [], "stop")
    assert '"arguments": {"city": "Rome"}' in prompt_of(client, messages=history, tools=[WEATHER])

    assert summary(ask(client, user("A"), tools=[WEATHER], parallel_tool_calls=False))[2:] == (calls[:1], "tool_calls")
    cut = summary(ask(client, user("A"), tools=[WEATHER], max_tokens=7))
    assert cut[1:] == ('Looking.\n<tool_call>{"name": "weather", "arguments": ', [], "length")
    assert summary(ask(client, user("A"), tools=[WEATHER], tool_choice="none"))[2:] == ([], "stop")
    assert summary(ask(client, user("C"), tools=[WEATHER]))[1:] == (SCRIPTS["C"][0], [], "stop")


def test_a_call_can_be_required(client: openai.OpenAI) -> None:
    named = {"type": "function", "function": {"name": "clock"}}
    assert summary(ask(client, user("B"), tools=[WEATHER, CLOCK], tool_choice=named))[1:] == (
        "",
        [("clock", {})],
        "tool_calls",
    )
    reasoning, content, [(name, arguments)], reason = summary(
        ask(client, user("A"), tools=[WEATHER], tool_choice="required")
    )
    assert (reasoning, content, name, reason) == ("Two cities.", "", "weather", "tool_calls")
    Place.model_validate(arguments)


def test_reasoning_can_be_hidden_or_left_in_the_text(client: openai.OpenAI) -> None:
    assert summary(ask(client, user("A"), extra_body={"include_reasoning": False}))[0] == ""
    raw = ask(client, user("A"), extra_body={"skip_special_tokens": False})
    assert raw.message.content == "".join(SCRIPTS["A"])


def test_an_answer_has_the_form_that_is_asked_for(client: openai.OpenAI) -> None:
    trip = client.chat.completions.parse(model="m", messages=user("A"), response_format=Trip, temperature=0).choices[0]
    assert isinstance(trip.message.parsed, Trip) and summary(trip)[0] == "Two cities."
    hot = client.chat.completions.parse(
        model="m",
        messages=user("B"),
        response_format=Trip,
        temperature=3,
        n=4,
        seed=1,
        logit_bias={"259": -100, "260": -100},
    )
    assert len({it.message.parsed.model_dump_json() for it in hot.choices if it.message.parsed}) == 4
    assert json.loads(ask(client, user("B"), response_format={"type": "json_object"}).message.content) == {}
    for form, content in [({"regex": r'It is \d/"'}, 'It is 0/"'), ({"choice": ["It is ø", "No"]}, "It is ø")]:
        assert summary(ask(client, user("B"), extra_body={"structured_outputs": form}))[1:] == (content, [], "stop")
    either: Any = {"tools": [WEATHER], "response_format": {"type": "json_object"}}
    assert summary(ask(client, user("B"), **either, logit_bias={str(ord("{")): 0.1}))[1:] == ("{}", [], "stop")
    assert ask(client, user("B"), **either, logit_bias={str(ord("<")): 0.1}).finish_reason == "tool_calls"


def schema(value: Any) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": value}}}


def test_what_cannot_be_done_is_refused_quickly_and_by_name(client: openai.OpenAI) -> None:
    deep: Any = {}
    for _ in range(70):
        deep = {"type": "array", "items": deep}

    def chain(length: int, copies: int) -> Any:
        links = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}] * copies} for at in range(length)}
        return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": False}}

    strict = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"not": {}}}}
    for fields, cause in [
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"$ref": "other.json"}), "other.json"),
        (schema({"enum": [f"choice {at}" for at in range(30000)]}), "too large"),
        (schema(deep), "nests over 64"),
        (schema(chain(300, 1)), "through its references"),
        (schema(chain(160, 1)), "`response_format`"),
        (schema(chain(40, 3)), "references written out"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "`response_format`"),
        ({"guided_regex": "(?<=a)b"}, "`guided_regex`"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
        ({"guided_regex": "a", "ignore_eos": True}, "`ignore_eos`"),
        ({"structured_outputs": {"grammar": "a"}}, "`grammar` is not supported"),
        ({"tools": [WEATHER, WEATHER]}, "twice"),
        ({"tools": [{"type": "custom"}]}, "`tools`[0]"),
        ({"tools": [strict]}, "is strict"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "not in `tools`"),
        ({"continue_final_message": True}, "the assistant's"),
    ]:
        start = time.monotonic()
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(model="m", messages=user("B"), extra_body=fields)
        assert cause in refusal.value.body["message"] and time.monotonic() - start < 10


def test_an_assistants_message_is_continued(client: openai.OpenAI) -> None:
    fields = {"continue_final_message": True}
    history = [*user("B"), {"role": "assistant", "content": "Some D"}]
    assert prompt_of(client, messages=history, **fields).endswith("assistant:Some D")
    assert summary(ask(client, history, extra_body=fields))[:2] == ("", "more")
    history[-1]["content"] = "<think>D"
    assert summary(ask(client, history, extra_body=fields))[:2] == ("more", "")


def test_tokens_usage_ids_and_the_log(client: openai.OpenAI, folder: Path) -> None:
    assert post(client, "/tokenize", prompt="é<|stop|>")["tokens"] == [0xC3, 0xA9, 256]
    forging = {"type": "function", "function": {"name": "f", "description": "<|stop|>"}}
    assert post(client, "/tokenize", messages=user("<|stop|>B"), tools=[forging])["tokens"].count(256) == 1
    with pytest.raises(openai.AuthenticationError):
        post(client.with_options(api_key="wrong"), "/tokenize", prompt="a")

    fields: Any = {"model": "m", "messages": user("A secret. " * 5 + "B"), "temperature": 0, "n": 2}
    first = client.chat.completions.create(**fields, user="own")
    again = client.chat.completions.create(**fields, user="own", extra_headers={"X-Request-Id": "mine"})
    assert (again._request_id, again.id, first.id) == ("mine", "chatcmpl-mine", f"chatcmpl-{first._request_id}")
    assert [it.usage.prompt_tokens_details.cached_tokens for it in (first, again)] == [0, 48]
    assert again.usage.prompt_tokens == post(client, "/tokenize", messages=fields["messages"])["count"]

    log = (folder / "log").read_text()
    [line] = [json.loads(it) for it in log.splitlines() if '"mine"' in it]
    assert (line["status"], line["cached_tokens"], line["finish_reasons"]) == (200, 48, ["stop", "stop"])
    assert '"status":401' in log and "secret" not in log and "sunny" not in log
    metrics = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    for name in ["queue", "first_token", "inter_token"]:
        assert int(metrics.split(f"tilewright_{name}_seconds_count ")[1].split()[0]) >= 2


def test_calls_go_in_the_content_for_a_template_that_has_no_place_for_them(tmp_path: Path) -> None:
    written = '[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    write_model(tmp_path, GRANITE, ["<|tool_call|>"], {"A": ["<|tool_call|>", written]})
    with serving(tmp_path) as url:
        client = connect(url)
        message = ask(client, user("A"), tools=[WEATHER]).message.model_dump()
        history = [*user("A"), message, {"role": "tool", "content": "B"}]
        assert f"assistant:<|tool_call|>{written}<|stop|>" in prompt_of(client, messages=history)
        message["tool_calls"][0]["function"]["arguments"] = '{"city": "<|tool_call|>"}'
        assert post(client, "/tokenize", messages=history)["tokens"].count(257) == 1


def test_tools_go_in_the_system_message_for_a_template_that_offers_none(tmp_path: Path) -> None:
    write_model(tmp_path, DEEPSEEK, [BEGIN], {})
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": '{"zone": 1}'}}
    tool = {"type": "function", "function": {"name": "clock", "description": BEGIN}}
    body = {"messages": [*user("A"), {"role": "assistant", "tool_calls": [call]}], "tools": [tool]}
    with serving(tmp_path) as url:
        prompt = prompt_of(connect(url), **body)
        assert prompt.startswith("system:") and json.dumps(tool["function"], ensure_ascii=False) in prompt
        assert prompt.endswith(f'user:Aassistant:{BEGIN}clock{{"zone": 1}}')
        assert post(connect(url), "/tokenize", **body)["tokens"].count(257) == 2


def test_channels(tmp_path: Path) -> None:
    script = ["<|channel|>", "analysis", "<|message|>", "Hm", "<|end|>", "<|start|>", "assistant"]
    write_model(
        tmp_path, CHANNELS, ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"], {"A": script}
    )
    with serving(tmp_path) as url:
        client = connect(url)
        assert summary(ask(client, user("A"))) == ("Hm", "", [], "stop")
        assert summary(ask(client, user("A"), response_format={"type": "json_object"})) == ("Hm", "{}", [], "stop")
        assert summary(ask(client, user("A"), tools=[CLOCK], tool_choice="required")) == (
            "Hm",
            "",
            [("clock", {})],
            "tool_calls",
        )
