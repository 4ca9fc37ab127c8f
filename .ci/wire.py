"""Reading what reached the model, in whichever dialect the agent spoke."""

import itertools
import json

ROLES = {"model": "assistant", "developer": "system"}
WRAPPERS = ("function", "functionCall", "functionResponse", "source", "inlineData", "image_url")


def first_of(value, *keys):
    return next(filter(None, map(value.get, keys)), "")


def pieces(value, role=""):
    """Each (role, text) in messages of any dialect. The role of a call or result has its id."""
    if isinstance(value, list):
        for item in value:
            yield from pieces(item, role)
    elif isinstance(value, dict):
        role = ROLES.get(value.get("role"), value.get("role")) or role
        for key in WRAPPERS:
            if isinstance(value.get(key), dict):
                value = {**value, **value[key]}
        answered = first_of(value, "tool_call_id", "tool_use_id", "call_id")
        call_id = answered or value.get("id")
        if arguments := first_of(value, "arguments", "args", "input"):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            yield f"call {call_id}", f"{value['name']} {json.dumps(arguments)}"
        elif media := first_of(value, "data", "url", "image_url"):
            yield role, f"<media {media.rpartition(',')[2]}>"
        else:
            role = f"result {call_id}" if answered or "response" in value else role
            for key in ("text", "content", "response", "output", "parts", "tool_calls"):
                yield from pieces(value.get(key), role)
    elif value:
        yield role, value


def seen(request):
    body = request["body"]
    systems = pieces(first_of(body, "system", "instructions", "systemInstruction"))
    messages = pieces(first_of(body, "messages", "contents", "input"))
    return [*(("system", text) for _, text in systems), *messages]


def numbered(conversation):
    """The pieces with a number for each call's id, because the client gets ids of hab's making."""
    numbers = {}
    for role, text in conversation:
        kind, _, call_id = role.partition(" ")
        yield f"{kind} {numbers.setdefault(call_id, len(numbers))}" if call_id else kind, text


def with_images_after_results(conversation):
    """The pieces as they stand in a dialect whose results hold only text."""
    moved, waiting, in_results = [], [], False
    for role, text in conversation:
        is_image = text.startswith("<media ")
        in_results = role.startswith("result") or (in_results and is_image)
        if in_results and is_image:
            waiting.append(("user", text))
        elif in_results:
            moved.append((role, text))
        else:
            moved += [*waiting, (role, text)]
            waiting = []
    return moved + waiting


def with_images_before_text(conversation):
    runs = (run for _, run in itertools.groupby(conversation, lambda piece: piece[0]))
    return [piece for run in runs for piece in sorted(run, key=lambda p: "<media " not in p[1])]


def strings(value):
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)
    elif isinstance(value, str):
        yield value


def declarations(value):
    """The tools in a request of any dialect, as (name, the whole declaration)."""
    if isinstance(value, dict) and value.keys() >= {"name", "description"} and "tools" not in value:
        yield value["name"], value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from declarations(item)
