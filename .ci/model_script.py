"""The scripted model's reading of a request: which directives it holds, and what to do now."""

import json
import re
from urllib.parse import quote, unquote

VERBS = "say|think|call|force|then|drip|wait|stall|fail|once|picky|break|end|slow|gap"
DIRECTIVE = re.compile(rf"\[\[({VERBS})\b ?([^\[\]]*)\]\]")
PICKY = "Invalid 'messages[1]': an assistant message must be followed by tool messages."
LIVE_QUESTION = re.compile(r"Call the tool (\w+) for the third word")
LIVE_WORD = re.compile(r"The (?:first|second|third) word is (\w+)")
# A script fails or breaks only on its first attempt, so each check's script needs words of its own.
ATTEMPTED = set()


def is_first_attempt(script):
    is_first = repr(script) not in ATTEMPTED
    ATTEMPTED.add(repr(script))
    return is_first


def text_of(value):
    if isinstance(value, list):
        return "\n".join(map(text_of, value))
    if isinstance(value, dict):
        return text_of(
            next(filter(None, map(value.get, ("text", "content", "output", "error"))), "")
        )
    return str(value or "")


def history(body):
    """The conversation in any dialect, as (kind, text) with kind user, call or result."""
    items = body.get("messages") or body.get("contents") or body.get("input") or []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        parts = item.get("content") or item.get("parts") or []
        parts = [{"text": parts}] if isinstance(parts, str) else parts
        if item.get("role") == "tool" or item.get("type") in (
            "function_call_output",
            "custom_tool_call_output",
        ):
            yield "result", text_of(item)
        elif item.get("tool_calls") or item.get("type") in ("function_call", "custom_tool_call"):
            yield "call", ""
        else:
            for part in parts:
                if part.get("type") == "tool_use" or "functionCall" in part:
                    yield "call", ""
                elif part.get("type") == "tool_result":
                    yield "result", text_of(part)
                elif "functionResponse" in part:
                    yield "result", text_of(part["functionResponse"].get("response"))
                elif item.get("role") == "user":
                    yield "user", text_of(part)


def offered(body):
    """The tools on offer, as (namespace, name)."""
    items = body["input"] if isinstance(body.get("input"), list) else []
    for tool in (body.get("tools") or []) + [t for item in items for t in item.get("tools") or []]:
        for inner in (
            tool.get("functionDeclarations") or tool.get("tools") or [tool.get("function", tool)]
        ):
            if "name" in inner:
                yield (tool["name"] if tool.get("type") == "namespace" else None), inner["name"]


def argument(text):
    try:
        return json.loads(unquote(text))
    except ValueError:
        return unquote(text)


def script(body):
    """What to send now: each (verb, text), or (call, (namespace, name, args))."""
    found, results, rounds, previous = [], [], 0, None
    for kind, text in history(body):
        if kind == "user" and DIRECTIVE.search(text):
            found, results, rounds = DIRECTIVE.findall(text.rpartition("[[anew]]")[2]), [], 0
        elif kind == "user" and (asked := LIVE_QUESTION.search(text)):
            words = " ".join(LIVE_WORD.findall(json.dumps(body)))
            found, results, rounds = [("call", asked[1]), ("then", ""), ("say", words)], [], 0
        elif kind == "result":
            rounds += previous != "result"
            results.append(text)
        previous = kind
    steps = [[]]
    for verb, rest in found:
        if verb == "then":
            steps.append([])
        else:
            steps[-1].append((verb, rest))
    if rounds >= len(steps):
        return [("say", "RESULT " + " | ".join(results))]
    actions = []
    for verb, rest in steps[rounds]:
        if verb == "picky":
            if re.search(r'"role": "(assistant|model)"', json.dumps(body)):
                return [("fail", f"400 say={quote(PICKY)}")]
            continue
        if verb == "once":
            if is_first_attempt((found, rounds)):
                return [("fail", rest)]
            continue
        if verb == "break":
            if is_first_attempt((found, rounds)):
                actions.append((verb, rest))
            continue
        if verb not in ("call", "force"):
            actions.append((verb, rest if verb == "fail" else unquote(rest)))
            continue
        name, *pairs = rest.split()
        tool = min(
            (t for t in offered(body) if t[1].endswith(name)), key=lambda t: len(t[1]), default=None
        )
        if verb == "force":
            tool = name.rpartition(".")[::2]
        args = {k: argument(v) for k, v in (pair.split("=", 1) for pair in pairs)}
        actions.append(("call", (*tool, args)) if tool else ("say", f"NO_TOOL {name}"))
    return actions or [("say", "ok")]
