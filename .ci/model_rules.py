"""The vendors' rules for a request. Each function yields what is wrong, in that vendor's words.

The rules come from the vendors' documentation and from public reports of their errors. No vendor's
server was asked, so a refusal here is only as true as its rule.
"""

import base64
import itertools
import json
import re
import struct

from model_dialects import thinks
from model_prefix import bindings, blocks_of, nested, sign


def subschemas(schema):
    if isinstance(schema, dict):
        yield schema
        inner = [schema.get(key) for key in ("items", "additionalProperties", "not")]
        for key in ("properties", "$defs", "definitions"):
            inner += (schema.get(key) or {}).values()
        for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            inner += schema.get(key) or []
        for each in inner:
            yield from subschemas(each)


def anthropic_rules(body):
    model, messages, tools = body["model"], body["messages"], body.get("tools") or []
    if len({tool.get("name") for tool in tools}) < len(tools):
        yield "tools: Tool names must be unique."
    for n, tool in enumerate(t for t in tools if "input_schema" in t):
        at, schema = f"tools.{n}.custom", tool["input_schema"]
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]):
            yield f"{at}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'"
        if schema.get("type") != "object":
            yield f"{at}.input_schema.type: Input should be 'object'"
        if schema.keys() & {"oneOf", "allOf", "anyOf"}:
            yield f"{at}.input_schema: does not support oneOf, allOf, or anyOf at the top level"
        if not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", k) for k in schema.get("properties", {})):
            yield f"{at}.input_schema.properties: Property keys should match pattern"
    if sum("cache_control" in block for block in nested(body)) > 4:
        yield "A maximum of 4 blocks with cache_control may be provided."
    if any(not block["text"].strip() for block in blocks_of(body.get("system"))):
        yield "system: text content blocks must contain non-whitespace text"
    seen, waiting, images, signatures = set(), [], [], bindings(body)
    for role, run in itertools.groupby(enumerate(messages), lambda pair: pair[1]["role"]):
        run = list(run)  # The API joins neighbours of one role.
        at, blocks = f"messages.{run[0][0]}", [b for _, m in run for b in blocks_of(m["content"])]
        for n, message in run:
            may_be_empty = (n, role) == (len(messages) - 1, "assistant") or role == "system"
            if not (message["content"] or may_be_empty):
                yield f"messages.{n}: all messages must have non-empty content"
        leading = itertools.takewhile(lambda block: block["type"] == "tool_result", blocks)
        if set(waiting) - {block["tool_use_id"] for block in leading}:
            yield f"{at}: `tool_use` ids were found without `tool_result` blocks immediately after"
        for block in blocks:
            inner = block.get("content") if block["type"] == "tool_result" else [block]
            for part in inner if isinstance(inner, list) else ():
                if part["type"] == "text" and not part["text"]:
                    yield "messages: text content blocks must be non-empty"
                elif part is block and part["type"] == "text" and not part["text"].strip():
                    yield "messages: text content blocks must contain non-whitespace text"
                elif part["type"] == "image":
                    images.append(part["source"])
            if block["type"] == "tool_result":
                if block["tool_use_id"] not in waiting:
                    yield f"{at}: unexpected `tool_use_id` found in `tool_result` blocks"
                if block.get("is_error") and not block.get("content"):
                    yield f"{at}.tool_result: content cannot be empty if `is_error` is true"
            elif block["type"] == "tool_use":
                if not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
                    yield f"{at}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
                if block["id"] in seen:
                    yield f"{at}: `tool_use` ids must be unique"
                seen.add(block["id"])
            elif block["type"] == "thinking" and re.search(r"-5[.-][1-9]\b", model):
                asked = (body.get("thinking") or {}).get("block_binding", {})
                drops = asked.get("prefix_mismatch_behavior") == "drop_block"
                if block["signature"] != signatures[run[0][0]] and not drops:
                    problem = "The block is bound to a different conversation."
                    yield f"{at}.content.0: Invalid `signature` in `thinking` block. {problem}"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
    if messages[-1]["role"] == "assistant" and re.search(r"-(4[.-][6-9]|5)\b", model):
        yield "This model does not support assistant message prefill."
    for source in images:
        head = base64.b64decode(source.get("data", "")[:44])
        if head.startswith(b"\x89PNG"):
            if source["media_type"] != "image/png":
                yield f"Image does not match the provided media type {source['media_type']}"
            limit = 2000 if len(images) > 20 else 8000
            if max(struct.unpack(">II", head[16:24])) > limit:
                words = f"exceed max allowed size: {limit} pixels"
                yield f"At least one of the image dimensions {words}"
        if source.get("media_type", "image/png")[6:] not in ("png", "jpeg", "gif", "webp"):
            yield "media_type: Input should be image/jpeg, image/png, image/gif or image/webp"


def openai_tool_rules(function):
    name, schema = function["name"], function.get("parameters") or {"type": "object"}
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
        yield f"Invalid 'tools[].name': {name!r} must match '^[a-zA-Z0-9_-]{{1,64}}$'."
    invalid = f"Invalid schema for function '{name}':"
    if schema.get("type") != "object" or schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}:
        words = "not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level"
        yield f"{invalid} schema must have type 'object' and {words}."
    for inner in subschemas(schema):
        if inner.get("type") == "array" and "items" not in inner:
            yield f"{invalid} array schema missing items."
        if function.get("strict") and inner.get("type") == "object":
            is_closed = inner.get("additionalProperties") is False
            if not is_closed or set(inner.get("required", [])) != set(inner.get("properties", {})):
                yield f"{invalid} 'additionalProperties' must be false, and every key 'required'."


def chat_rules(body):
    model, messages, tools = body["model"], body["messages"], body.get("tools") or []
    is_openai = model.startswith("gpt")
    if len(tools) > 128 and re.match("gpt|deepseek", model):
        yield f"Invalid 'tools': array too long. Expected maximum length 128, but got {len(tools)}."
    for tool in tools if is_openai else ():
        yield from openai_tool_rules(tool["function"])
    turn = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=0)
    waiting = set()
    for n, message in enumerate([*messages, {"role": "end"}]):
        calls = message.get("tool_calls") or []
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                yield "A message with role 'tool' must answer a preceding message's 'tool_calls'."
            if any(part["type"] != "text" for part in blocks_of(message["content"])) and is_openai:
                yield f"Invalid 'messages[{n}]'. Image URLs are only allowed for role 'user'."
            waiting.discard(message["tool_call_id"])
            continue
        if waiting:
            yield "An assistant message with 'tool_calls' must be followed by tool messages."
        waiting = {call["id"] for call in calls}
        if is_openai and any(len(call_id) > 40 for call_id in waiting):
            yield f"Invalid 'messages[{n}].tool_calls[0].id': string too long. Maximum length 40."
        if "kimi" in model and message["role"] != "end" and not (message.get("content") or calls):
            yield f"the message at position {n} with role '{message['role']}' must not be empty"
        if not calls or not thinks(body):
            continue
        if "deepseek" in model and message.get("reasoning_content") is None:
            yield "The `reasoning_content` in the thinking mode must be passed back to the API."
        if "kimi" in model and message.get("reasoning_content") is None:
            words = "thinking is enabled but reasoning_content is missing"
            yield f"{words} in assistant tool call message at index {n}"
        if "gemini" in model and n > turn and "thought_signature" not in json.dumps(calls[0]):
            yield "Function call is missing a thought_signature in functionCall parts."
    for call in (c for m in messages for c in m.get("tool_calls") or [] if "qwen" in model):
        try:
            json.loads(call["function"]["arguments"])
        except ValueError:
            yield 'The "function.arguments" parameter of the code model must be in JSON format.'


def responses_rules(body):
    items = blocks_of(body.get("input"))
    tools = (body.get("tools") or []) + [tool for item in items for tool in item.get("tools") or []]
    for tool in (inner for outer in tools for inner in outer.get("tools") or [outer]):
        if tool.get("type") == "function":
            yield from openai_tool_rules(tool)
    calls, answered = [], set()
    for n, item in enumerate(items):
        kind = item.get("type", "message")
        if len(item.get("call_id") or "") > 64:
            yield f"Invalid 'input[{n}].call_id': string too long. Expected maximum length 64."
        prefix = {"function_call": "fc", "message": "msg", "reasoning": "rs"}.get(kind, "")
        if not (item.get("id") or prefix).startswith(prefix):
            yield f"Invalid 'input[{n}].id'. Expected an ID that begins with '{prefix}'."
        if kind in ("function_call", "custom_tool_call"):
            calls.append(item["call_id"])
            if not re.fullmatch(r"[a-zA-Z0-9_-]+", item["name"]):
                yield f"Invalid 'input[{n}].name': string does not match pattern."
        elif kind.endswith("_call_output"):
            answered.add(item["call_id"])
            if item["call_id"] not in calls:
                yield f"No tool call found for function call output with call_id {item['call_id']}."
        elif (
            kind == "reasoning" and body.get("store") is False and not item.get("encrypted_content")
        ):
            yield f"Item with id '{item.get('id')}' not found. Items are not persisted."
        elif item.get("role") == "assistant":
            kinds = {part["type"] for part in item["content"] if isinstance(part, dict)}
            if kinds - {"output_text", "refusal"}:
                yield f"Invalid value in input[{n}]. Supported: 'output_text' and 'refusal'."
    for call_id in set(calls) - answered:
        yield f"No tool output found for function call {call_id}."


def gemini_rules(body):
    contents = body["contents"]
    declared = [f for tool in body.get("tools") or [] for f in tool.get("functionDeclarations", [])]
    known = (
        "type format title description nullable enum maxItems minItems properties required anyOf "
        "minProperties maxProperties minLength maxLength pattern example propertyOrdering default "
        "items minimum maximum oneOf allOf"
    )
    if len(declared) > 512:
        yield "At most 512 function declarations can be specified."
    for function in declared:
        if not re.fullmatch(r"[a-zA-Z_][\w.:-]{0,127}", function["name"], re.ASCII):
            yield f"Invalid function name {function['name']!r}."
        for inner in subschemas(function.get("parameters")):  # parametersJsonSchema takes any
            for key in inner.keys() - known.split():
                yield f'Invalid JSON payload received. Unknown name "{key}" in {function["name"]}.'
            if str(inner.get("type")).lower() == "array" and "items" not in inner:
                yield f"function_declarations[{function['name']}].parameters.items: missing field."

    def having(key, n):
        return [part for part in contents[n].get("parts", []) if key in part] if n >= 0 else []

    users = [n for n, content in enumerate(contents) if content.get("role") != "model"]
    turn = max((n for n in users if not having("functionResponse", n)), default=-1)
    for n, content in enumerate(contents):
        if not content.get("parts"):
            yield f"GenerateContentRequest.contents[{n}].parts: contents.parts must not be empty."
        elif n in users and all(part == {"text": ""} for part in content["parts"]):
            yield "Unable to submit request because it must have a text parameter."
        calls, results = having("functionCall", n), having("functionResponse", n)
        if calls and n - 1 not in users:
            yield "Please ensure that function call turn comes immediately after a user turn."
        if results and not having("functionCall", n - 1):
            yield "Please ensure that function response turn comes immediately after a call turn."
        if len(results) != len(having("functionCall", n - 1)):
            yield "The number of function response parts must equal that of function call parts."
        needs_signature = calls and n > turn and re.search("gemini-[3-9]", body["model"])
        if needs_signature and "thoughtSignature" not in calls[0]:
            yield "Function call is missing a thought_signature in functionCall parts."
        for part in content.get("parts", []):
            allowed = (None, sign("gemini"), "skip_thought_signature_validator")
            if part.get("thoughtSignature") not in allowed:
                yield "Corrupted thought signature."
    if len(contents) - 1 not in users:
        yield "Requests ending with a model turn are not supported."
