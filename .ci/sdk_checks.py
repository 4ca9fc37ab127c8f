"""Every input item, content block and tool type that the SDKs know, on one real agent."""

import collections.abc
import re
import sys
import types
import typing

import anthropic.types
import anthropic.types.beta
import openai.types.chat
import openai.types.responses
import typing_extensions
from served import Served

from test_hab import IMAGE, PIXEL, assistant, user

# Where a field's text must be more than a word, this is its value.
TEXTS = {"arguments": "{}", "url": IMAGE["image_url"]["url"], "data": PIXEL}
# hab may refuse these types, and the README must then give the reason.
REFUSED = re.compile(
    r"input_audio|item_reference|compaction_trigger|container_upload"
    # Only the vendor knows the schemas of these tools.
    r"|(bash|text_editor|memory|wait|\w+_toolset)_\d+"
    r"|computer|computer_use_preview|local_shell|shell|apply_patch|clock|video_read"
)
# A real API refuses these parts too unless they have one of their optional fields.
NEEDED = {
    "input_image": {"image_url": TEXTS["url"]},
    "input_file": {"filename": "a.txt", "file_data": "aGk="},
    "file": {"file": {"filename": "a.txt", "file_data": "aGk="}},
    "image": {"source": {"type": "base64", "media_type": "image/png", "data": PIXEL}},
    "document": {"source": {"type": "text", "media_type": "text/plain", "data": "hi"}},
}


def smallest(kind, name=""):
    """A value of that type, with each optional field but `type` left out."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        fields = typing_extensions.get_type_hints(kind, include_extras=True)
        kept = [k for k, v in fields.items() if k == "type" or "Required[" in str(v)[:40]]
        value = {key: smallest(fields[key], key) for key in kept}
        return {**value, **NEEDED.get(value.get("type"), {})}
    if origin is typing.Literal:
        return inner[0]
    if origin in (typing.Union, types.UnionType, typing.Annotated, typing_extensions.Required):
        return smallest(inner[0], name)
    if origin is dict or kind is object:
        return {}
    if isinstance(origin, type) and issubclass(origin, collections.abc.Iterable):
        return [smallest(inner[0], name)]
    return {str: TEXTS.get(name, "word"), bool: False, int: 1, float: 1.0}.get(kind, [])


def samples(union):
    for kind in filter(typing_extensions.is_typeddict, typing.get_args(union)):
        value = smallest(kind)
        yield value.get("type") or kind.__name__, value


class SdkTypes(Served):
    name = "copilot"
    outcomes = collections.defaultdict(list)

    @classmethod
    def tearDownClass(cls):
        taken, refused = cls.outcomes["taken"], cls.outcomes["refused"]
        names = ", ".join(sorted(set(refused)))
        print(f"[{len(taken)} types taken, {len(refused)} refused: {names}]", file=sys.stderr)

    def check_each(self, union, path, body_with):
        """`body_with` puts a value into a request that ends in the words "Go on."."""
        for kind, value in samples(union):
            with self.subTest(kind):
                answer = self.hab.post(path, **body_with(value))
                self.outcomes["refused" if answer.error else "taken"].append(kind)
                if REFUSED.fullmatch(kind) and answer.error:
                    self.assertIn(answer.status, (400, 404), answer.raw)
                else:
                    self.assertEqual(answer.status, 200, f"{value}: {answer.raw}")
                    self.assertIn("Go on.", str(self.last_seen()))

    def test_responses_items(self):
        def body_with(item):
            """A real API wants a call before each output, and an output after each call."""
            calls = {
                "function_call": {"name": "word", "arguments": "{}"},
                "custom_tool_call": {"name": "word", "input": "word"},
            }
            kind = str(item.get("type")).removesuffix("_output")
            pair = [item]
            if kind in calls:
                item = {"call_id": "word", **item}
                pair = [{"type": kind, "call_id": "word", **calls[kind]}]
                pair += [{"type": f"{kind}_output", "call_id": "word", "output": "word"}]
                pair[item["type"] != kind] = item
            return {"input": [user("hi"), *pair, user("Go on.")]}

        self.check_each(openai.types.responses.ResponseInputItemParam, "responses", body_with)

    def test_responses_parts(self):
        self.check_each(
            openai.types.responses.ResponseInputContentParam,
            "responses",
            lambda part: {"input": [user([part]), assistant("Yes."), user("Go on.")]},
        )

    def test_responses_tools(self):
        own = {"type": "function", "name": "own"}
        self.check_each(
            openai.types.responses.ToolParam,
            "responses",
            lambda tool: {"input": "Go on.", "tools": [own, tool]},
        )

    def test_chat_parts(self):
        self.check_each(
            openai.types.chat.ChatCompletionContentPartParam,
            "chat/completions",
            lambda part: {"messages": [user([part]), assistant("Yes."), user("Go on.")]},
        )

    def test_chat_tools(self):
        self.check_each(
            openai.types.chat.ChatCompletionToolUnionParam,
            "chat/completions",
            lambda tool: {"messages": [user("Go on.")], "tools": [tool]},
        )

    def test_anthropic_blocks(self):
        def body_with(block):
            use = {"type": "tool_use", "id": "word", "name": "word", "input": {}}
            result = {"type": "tool_result", "tool_use_id": "word"}
            kind, text = block["type"], {"type": "text", "text": "Yes."}
            if kind in ("tool_use", "tool_result"):
                middle = [assistant([{**use, **block} if kind == "tool_use" else use])]
                middle += [user([block if kind == "tool_result" else result]), assistant([text])]
            elif "thinking" in kind or "_tool_" in kind or kind in ("compaction", "fallback"):
                middle = [assistant([block, text])]
            else:
                middle = [assistant([text]), user([block]), assistant([text])]
            return {"max_tokens": 9999, "messages": [user("hi"), *middle, user("Go on.")]}

        self.check_each(anthropic.types.ContentBlockParam, "messages", body_with)
        self.check_each(anthropic.types.beta.BetaContentBlockParam, "messages", body_with)

    def test_anthropic_tools(self):
        own = {"name": "own", "input_schema": {"type": "object"}}
        self.check_each(
            anthropic.types.ToolUnionParam,
            "messages",
            lambda tool: {"max_tokens": 9999, "messages": [user("Go on.")], "tools": [own, tool]},
        )
