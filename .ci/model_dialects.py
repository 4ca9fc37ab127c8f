"""The scripted model's answers. Each dialect yields a stream's events, and returns the whole."""

import json
import re
import time
import uuid

from model_prefix import bindings, sign

TOKENS_OUT, TOKENS_THOUGHT = 56, 16


class Break(Exception):
    """A dialect raises this where its stream is to break, with the way in which it breaks."""


def steps_of(actions):
    """Each (verb, value, tear) up to a break. `tear` is how a call breaks off, if it does."""
    actions = [action for action in actions if action[0] not in ("end", "slow")]
    for index, (verb, value) in enumerate(actions):
        if verb != "break":
            yield verb, value, None
        elif actions[index + 1 :] and actions[index + 1][0] == "call":
            yield *actions[index + 1], value
        else:
            raise Break(value)


def fragments(actions, arguments, tear):
    """A call's arguments as they arrive: in up to eight pieces, over the seconds of [[slow]]."""
    text, seconds = half(arguments, tear), float(dict(actions).get("slow", 0))
    size = -(-len(text) // 8)
    for at in range(0, len(text), size):
        time.sleep(seconds * size / len(text))
        yield text[at : at + size]


def thinks(body):
    names = r"gpt-[56]|gemini-[34]|deepseek|kimi|qwen3|claude-(opus|sonnet|haiku|fable)-5"
    asked = (body.get("thinking") or {}).get("type")
    return asked in ("enabled", "adaptive") or (not asked and bool(re.search(names, body["model"])))


def ending(actions, **words):
    """The dialect's word for how the answer ends: length, filter, call or stop."""
    usual = "call" if any(verb == "call" for verb, _ in actions) else "stop"
    return words[dict(actions).get("end", usual)]


def half(text, tear):
    return text[: len(text) // 2] if tear else text


def pieces(verb, text):
    if verb != "drip":
        yield text
        return
    for n in range(int(text)):
        time.sleep(0.1 if n else 0)
        yield f"w{n} "


def new_id(prefix):
    return prefix + uuid.uuid4().hex[:20]


def chat(body, actions, size, cached):
    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": body["model"]}
    spent = (("end", "length") in actions and body.get("max_tokens")) or TOKENS_OUT
    usage = {"prompt_tokens": size, "completion_tokens": spent, "total_tokens": size + spent}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    text, calls = "", []

    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    yield chunk({"role": "assistant", "content": ""})
    for verb, value, tear in steps_of(actions):
        if verb == "gap":
            time.sleep(float(value))
        elif verb == "call":
            at, function = len(calls), {"name": value[1], "arguments": json.dumps(value[2])}
            call = {"id": new_id("call_"), "type": "function"}
            if "kimi" in body["model"]:  # Kimi's ids name the tool, and count the calls.
                before = sum(len(m.get("tool_calls") or []) for m in body["messages"])
                call["id"] = f"functions.{value[1]}:{before + at}"
            if "gemini" in body["model"] and not calls:
                call["extra_content"] = {"google": {"thought_signature": sign("gemini")}}
            calls.append({**call, "function": function})
            opening = {"index": at, **call, "function": {**function, "arguments": ""}}
            yield chunk({"tool_calls": [opening]})
            for piece in fragments(actions, function["arguments"], tear):
                yield chunk({"tool_calls": [{"index": at, "function": {"arguments": piece}}]})
            if tear:
                raise Break(tear)
        elif verb == "think":
            yield chunk({"reasoning_content": value})
        else:
            for piece in pieces(verb, value):
                text += piece
                yield chunk({"content": piece})
    finish = ending(
        actions, length="length", filter="content_filter", call="tool_calls", stop="stop"
    )
    yield chunk({}, finish)
    yield {**chunk({}), "choices": [], "usage": usage}
    yield "[DONE]"
    message = {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {})}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return {**head, "object": "chat.completion", "usage": usage, "choices": [choice]}


def responses(body, actions, size, cached):
    whole = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
    whole.update(model=body["model"], status="in_progress", output=[])
    yield {"type": "response.created", "response": whole}
    for verb, value, tear in steps_of(actions):
        if verb == "gap":
            time.sleep(float(value))
            continue
        prefix = {"call": "fc_", "think": "rs_"}.get(verb, "msg_")
        at = {"output_index": len(whole["output"]), "item_id": new_id(prefix)}
        item = {"id": at["item_id"], "status": "completed"}
        added = {"type": "response.output_item.added", **at}
        if verb == "call" and "RAW" in value[2]:  # a freeform tool, such as Codex's exec
            item.update(type="custom_tool_call", call_id=new_id("call_"), name=value[1])
            item.update(input=value[2]["RAW"])
        elif verb == "call":
            item.update(type="function_call", call_id=new_id("call_"), name=value[1])
            item.update({"namespace": value[0]} if value[0] else {}, arguments=json.dumps(value[2]))
            yield {**added, "item": {**item, "arguments": ""}}
            for piece in fragments(actions, item["arguments"], tear):
                yield {"type": "response.function_call_arguments.delta", **at, "delta": piece}
            if tear:
                raise Break(tear)
            done = "response.function_call_arguments.done"
            yield {"type": done, **at, "arguments": item["arguments"]}
        elif verb == "think":
            part, at = {"type": "summary_text", "text": value}, {**at, "summary_index": 0}
            item.update(type="reasoning", summary=[part], encrypted_content=sign(item["id"]))
            yield {**added, "item": {**item, "summary": []}}
            kind = "response.reasoning_summary"
            yield {"type": f"{kind}_part.added", **at, "part": {**part, "text": ""}}
            yield {"type": f"{kind}_text.delta", **at, "delta": value}
            yield {"type": f"{kind}_part.done", **at, "part": part}
        else:
            part = {"type": "output_text", "text": "", "annotations": []}
            at = {**at, "content_index": 0}
            phase = ending(
                actions, length=None, filter=None, call="commentary", stop="final_answer"
            )
            item.update(type="message", role="assistant", content=[part], phase=phase)
            yield {**added, "item": {**item, "content": []}}
            yield {"type": "response.content_part.added", **at, "part": part}
            for piece in pieces(verb, value):
                part["text"] += piece
                yield {"type": "response.output_text.delta", **at, "delta": piece}
        whole["output"].append(item)
        yield {"type": "response.output_item.done", **at, "item": item}
    reason = ending(
        actions, length="max_output_tokens", filter="content_filter", call=None, stop=None
    )
    usage = {"input_tokens": size, "output_tokens": TOKENS_OUT, "total_tokens": size + TOKENS_OUT}
    usage["input_tokens_details"] = {"cached_tokens": cached}
    usage["output_tokens_details"] = {"reasoning_tokens": TOKENS_THOUGHT}
    whole.update(status="incomplete" if reason else "completed", usage=usage)
    whole.update(incomplete_details=reason and {"reason": reason})
    yield {"type": f"response.{whole['status']}", "response": whole}
    return whole


def anthropic(body, actions, size, cached):
    usage = {"input_tokens": 3, "cache_read_input_tokens": cached, "output_tokens": 1}
    usage["cache_creation_input_tokens"] = max(0, size - cached - 3)
    whole = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": body["model"]}
    whole.update(content=[], stop_reason=None, usage=usage)
    yield {"type": "message_start", "message": whole}
    yield {"type": "ping"}
    for verb, value, tear in steps_of(actions):
        index = len(whole["content"])
        start = {"type": "content_block_start", "index": index}
        delta = {"type": "content_block_delta", "index": index}
        if verb == "gap":
            for _ in range(4):
                time.sleep(float(value) / 4)
                yield {"type": "ping"}
            continue
        if verb == "call":
            block = {
                "type": "tool_use",
                "id": new_id("toolu_"),
                "name": value[1],
                "input": value[2],
            }
            yield {**start, "content_block": {**block, "input": {}}}
            yield {**delta, "delta": {"type": "input_json_delta", "partial_json": ""}}
            for piece in fragments(actions, json.dumps(value[2]), tear) if value[2] else ():
                yield {**delta, "delta": {"type": "input_json_delta", "partial_json": piece}}
            if tear:
                raise Break(tear)
        else:
            kind = "thinking" if verb == "think" else "text"
            block = {"type": kind, kind: "", **({"signature": ""} if verb == "think" else {})}
            yield {**start, "content_block": block}
            for piece in pieces(verb, value):
                block[kind] += piece
                yield {**delta, "delta": {"type": f"{kind}_delta", kind: piece}}
            if verb == "think":
                block["signature"] = signature = bindings(body)[-1]
                yield {**delta, "delta": {"type": "signature_delta", "signature": signature}}
        whole["content"].append(block)
        yield {"type": "content_block_stop", "index": index}
    whole["stop_reason"] = ending(
        actions, length="max_tokens", filter="refusal", call="tool_use", stop="end_turn"
    )
    usage["output_tokens"] = TOKENS_OUT
    yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}
    return whole


def gemini(body, actions, size, cached):
    finish = ending(actions, length="MAX_TOKENS", filter="SAFETY", call="STOP", stop="STOP")
    limit = body.get("generationConfig", {}).get("maxOutputTokens", 65_536)
    spent = limit - TOKENS_THOUGHT if finish == "MAX_TOKENS" else TOKENS_OUT

    def reply(parts, last=False):
        usage = {"promptTokenCount": size, "cachedContentTokenCount": cached}
        usage.update(candidatesTokenCount=spent, thoughtsTokenCount=TOKENS_THOUGHT)
        usage.update(totalTokenCount=size + spent + TOKENS_THOUGHT)
        candidate = {"content": {"role": "model", "parts": parts}}
        candidate.update({"finishReason": finish} if last else {})
        return {"candidates": [candidate], "usageMetadata": usage}

    parts, signature = [], {"thoughtSignature": sign("gemini")}
    for verb, value, tear in steps_of(actions):
        if tear:  # Gemini never sends part of a call.
            raise Break(tear)
        if verb == "gap":
            time.sleep(float(value))
        elif verb == "call":  # Only the first call of a message is signed.
            time.sleep(float(dict(actions).get("slow", 0)))
            parts.append({"functionCall": {"name": value[1], "args": value[2]}, **signature})
            signature = {}
            yield reply(parts[-1:])
        else:
            for piece in pieces(verb, value):
                parts.append({"text": piece, **({"thought": True} if verb == "think" else {})})
                yield reply(parts[-1:])
    yield reply([{"text": "", **signature}], last=True)
    return reply(parts, last=True)


def failure(words, dialect=anthropic, status=500):
    """An error in the shape of the dialect's vendor."""
    kinds = {400: "invalid_request_error", 429: "rate_limit_error"}
    error = {"type": kinds.get(status, "api_error"), "message": words}
    if dialect is gemini:
        name = {400: "INVALID_ARGUMENT", 403: "PERMISSION_DENIED", 429: "RESOURCE_EXHAUSTED"}
        return {"error": {"code": status, "message": words, "status": name.get(status, "INTERNAL")}}
    if dialect is anthropic:
        return {"type": "error", "error": error, "request_id": new_id("req_")}
    return {"error": {**error, "param": None, "code": None}}
