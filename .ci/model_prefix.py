"""A request as a prefix of blocks: its tokens, the prompt cache, and the signatures of thoughts."""

import base64
import functools
import hashlib
import json

CACHE_MARKS = ("cache_control", "copilot_cache_control", "prompt_cache_breakpoint")
STORED = set()  # the digest of each prefix that an accepted request has put in the cache


def sign(value):
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
    return base64.b64encode(digest).decode()


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def nested(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, (dict, list)):
            yield from nested(inner)


def unmarked(value):
    """The value without its cache marks and null fields, which are no part of a prefix."""
    if isinstance(value, dict):
        return {k: unmarked(v) for k, v in value.items() if k not in CACHE_MARKS and v is not None}
    return list(map(unmarked, value)) if isinstance(value, list) else value


def groups(body):
    """A request's blocks in groups: first the tools and the system prompt, then each message."""
    system = blocks_of(body.get("system") or body.get("instructions"))
    system = [block for block in system if not block["text"].startswith("x-anthropic-billing")]
    yield [*(body.get("tools") or []), *system, *filter(None, [body.get("systemInstruction")])]
    for item in body.get("messages") or body.get("contents") or blocks_of(body.get("input")):
        parts = blocks_of(item.get("content") or item.get("parts"))
        unseen = ("role", "content", "parts", "id", "output_config")
        kept = (key for key in item if key not in unseen and not key.startswith("internal"))
        rest = {key: item[key] for key in kept if item[key] is not None}
        yield [[item.get("role"), part] for part in parts] + [rest] * bool(rest)


def spelling(block):
    return json.dumps(unmarked(block), sort_keys=True)


def units(body):
    """A request as the texts of its blocks, in the order in which a cache reads them."""
    return [spelling(block) for group in groups(body) for block in group]


def bindings(body):
    """The signature of a thought of Claude's in each message, and last in the answer.

    A signature covers all that stands before its message, except for other thoughts.
    """
    signatures = [""]
    for group in groups(body):
        covered = [text for text in map(spelling, group) if '"signature"' not in text]
        signatures.append(functools.reduce(lambda *pair: sign(pair), covered, signatures[-1]))
    return signatures[1:]


def cache(body):
    """The request's tokens, and how many are cached. Anthropic stores only at a cache mark."""
    digest, size, cached = hashlib.sha256(body["model"].encode()), 0, 0
    for block in (block for group in groups(body) for block in group):
        unit = spelling(block)
        is_marked = any("cache_control" in inner for inner in nested(block))
        digest.update(unit.encode())
        size += len(unit) // 4
        cached = size if digest.digest() in STORED else cached
        if not body["model"].startswith("claude") or is_marked:
            STORED.add(digest.digest())
    return size + 3, cached
