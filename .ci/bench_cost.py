"""The cost of input through hab and through acp2api, as a multiple of the direct cost.

    python .ci/bench_cost.py [AGENT...]

    new       eight new chats that share a system prompt of 20 KB and 17 tools
    replay    eight turns of a chat of 60 to 100 KB, whose last message is never repeated as sent
    long      21 tool rounds, with a /retry, an interrupt, a background review and an idle spell
    Aider     eight turns of the real Aider on 60 KB of files, with an edit in every second turn
    Hermes    15 tool rounds of the real Hermes in three turns, with idle spells between

The cache is that of model.py, and a cached token costs a tenth. That cache matches whole blocks
and never expires. Every request that reaches the model counts, an agent's side requests too.

For the direct cost, the client's requests go to the model in the agent's own dialect. On
Anthropic's, they mark the system prompt and the last three messages. Aider and Hermes instead run
against the model themselves, and only for Copilot and Claude. Aider sets its own marks.

Each run has text of its own, so only an agent's own instructions can be cached beforehand.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import rig
from bench import Bridge
from model_dialects import TOKENS_OUT, TOKENS_THOUGHT
from served import NINE, call, say, serve

from test_hab import Client, assistant, eventually, results, system, tool, user

CACHED_PRICE = 0.1
SOON_IDLE = {"IDLE_SECS": 12, "SWEEP_SECS": 1}  # These limits stand in for eleven idle minutes.
WITH_REAL_CLIENTS = ("copilot", "claude")


class UnableError(Exception):
    """A bridge did not do a workload as the client asked, so that run has no cost to compare."""


def prose(size):
    """Text of that many bytes, which no other run has."""
    line = f"Note {os.urandom(4).hex()} holds for each case, so follow it with care.\n"
    return (line * (size // len(line) + 1))[:size].strip()


def steps(*rounds):
    return "[[anew]]" + "[[then]]".join(rounds)


def await_idle(hab):
    """Wait until hab has stopped the agent. Its sessions and its directory are then gone."""
    eventually(lambda: not hab.holds()["sessions"] and not list(hab.private.glob("hab-*")))


# == Made-up clients ===============================================================================


class Chatter:
    """A client of one bridge, which keeps the messages of each request that it has sent."""

    def __init__(self, bridge):
        self.bridge = bridge
        self.sent = []
        self.tools = []

    def take_tools(self):
        self.tools = [tool(f"tool{n}", "kabcdefg", description=prose(1400)) for n in range(17)]

    def options(self, messages):
        self.sent.append(messages)
        return {"stream": True, **({"tools": self.tools} if self.tools else {})}

    def ask(self, messages):
        answer = self.bridge.chat(messages, **self.options(messages))
        if answer.status != 200 or answer.error:
            raise UnableError(f"an error: {answer.raw[-200:]!r}")
        return answer.message

    def work(self, history, prompt, rounds):
        """The history after that prompt and its tool rounds, each with a result of 3 KB."""
        messages = [*history, user(prompt)]
        for done in range(rounds):
            message = self.ask(messages)
            if not message["tool_calls"]:
                raise UnableError(f"no tool call in request {len(self.sent)} (round {done + 1})")
            messages = messages + results(message, lambda _: prose(3000))
        return messages

    def finish(self, messages):
        text = self.ask(messages)["content"]
        if not text.strip().endswith("ok"):
            raise UnableError(f"a wrong answer to request {len(self.sent)}: {text[:100]!r}")
        return [*messages, assistant(text)]

    def hang_up(self, messages):
        with (
            self.bridge.begin(messages, **self.options(messages)) as connection,
            connection.getresponse() as response,
        ):
            if not any(b"w1" in line for line in response):
                raise UnableError("no stream to interrupt")


def new_chats(client):
    client.take_tools()
    rules = system(prose(20_000))
    for _ in range(8):
        client.finish([rules, user(prose(200))])


def replays(client):
    messages = [system(prose(5000)), user(prose(50_000)), assistant("I have the files.")]
    reminder = prose(1000)
    for _ in range(8):
        question = prose(5000)
        *_, answer = client.finish([*messages, user(f"{question}\n\n{reminder}")])
        messages = [*messages, user(question), answer]


def long_turns(client):
    def task(rounds, ending="[[say ok]]"):
        calls = [call("tool0", k=os.urandom(4).hex()) for _ in range(rounds)]
        return f"{prose(200)} {steps(*calls, ending)}", rounds

    client.take_tools()
    first = client.finish(client.work([system(prose(20_000))], *task(8)))
    retried = task(3)
    for _ in range(2):
        chat = client.finish(client.work(first, *retried))
    chat = client.work(chat, *task(2, "[[drip 100]]"))
    client.hang_up(chat)
    chat = client.finish(client.work(chat, *task(2)))
    client.finish(client.work(chat, *task(1)))  # The review is a fork, which the chat never shows.
    chat = client.finish(client.work(chat, *task(0)))
    if not isinstance(client.bridge, Bridge):  # acp2api keeps its agent, and so pays nothing here.
        await_idle(client.bridge)
    client.finish(client.work(chat, *task(2)))


# == The same requests, sent directly ==============================================================


def calls_of(message):
    return [(each["id"], each["function"]) for each in message.get("tool_calls", [])]


def as_chat(messages, functions):
    shown = [{k: v for k, v in m.items() if v and k != "reasoning_content"} for m in messages]
    tools = [{"type": "function", "function": function} for function in functions]
    return "/v1/chat/completions", {"messages": shown, "tools": tools}


def as_responses(messages, functions):
    items = []
    for message in messages:
        text = message["content"]
        if message["role"] == "tool":
            output = {"call_id": message["tool_call_id"], "output": text}
            items.append({"type": "function_call_output", **output})
        elif text:
            items.append({"role": message["role"], "content": text})
        items += [{"type": "function_call", "call_id": key, **f} for key, f in calls_of(message)]
    tools = [{"type": "function", **function} for function in functions]
    return "/v1/responses", {"input": items, "tools": tools}


def as_anthropic(messages, functions):
    turns = []
    for message in messages:
        blocks = [{"type": "text", "text": message["content"]}] if message["content"] else []
        if message["role"] == "tool":
            result = {"tool_use_id": message["tool_call_id"], "content": blocks}
            blocks = [{"type": "tool_result", **result}]
        for key, function in calls_of(message):
            use = {"id": key, "name": function["name"], "input": json.loads(function["arguments"])}
            blocks.append({"type": "tool_use", **use})
        turns.append({"role": message["role"].replace("tool", "user"), "content": blocks})
    for turn in [turns[0], *turns[-3:]]:
        turn["content"][-1]["cache_control"] = {"type": "ephemeral"}
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in functions
    ]
    body = {"system": turns[0]["content"], "messages": turns[1:], "tools": tools}
    return "/v1/messages", {**body, "model": "claude-direct"}


def as_gemini(messages, functions):
    turns = []
    for message in messages:
        parts = [{"text": message["content"]}] if message["content"] else []
        if message["role"] == "tool":
            result = {"name": "tool0", "response": {"output": message["content"]}}
            parts = [{"functionResponse": result}]
        for _, f in calls_of(message):
            parts.append({"functionCall": {"name": f["name"], "args": json.loads(f["arguments"])}})
        turns.append(
            {"role": "model" if message["role"] == "assistant" else "user", "parts": parts}
        )
    tools = [{"functionDeclarations": functions}] if functions else []
    body = {"systemInstruction": turns[0], "contents": turns[1:], "tools": tools}
    return "/v1beta/models/direct:streamGenerateContent", body


DIALECTS = {
    "/chat/completions": as_chat,
    "/responses": as_responses,
    "/messages": as_anthropic,
    "enerateContent": as_gemini,
}


def send_directly(client, agents_path):
    """The model keeps a cache for each model's name, so the bridge's run has not warmed this."""
    model = Client()
    model.port = int(rig.MODEL_URL.rpartition(":")[2])
    dialect = DIALECTS[next(filter(agents_path.endswith, DIALECTS))]
    for messages in client.sent:
        path, body = dialect(messages, [each["function"] for each in client.tools])
        with model.connect() as connection:
            model.send(connection, "POST", path, {"model": "direct", "stream": True, **body})
            with connection.getresponse() as response:
                assert response.status == 200, response.read()


# == Real clients ==================================================================================


@contextlib.contextmanager
def client_folder(files):
    """A folder with those files, and a function that runs a client with that folder as its HOME."""

    def run(*argv, typed="", **env):
        env.update(HOME=folder, PATH=os.environ["PATH"], LITELLM_LOCAL_MODEL_COST_MAP="True")
        how = {"cwd": folder, "env": env, "input": typed, "timeout": 600}
        done = subprocess.run(argv, capture_output=True, text=True, **how)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        yield Path(folder), run


def aider(url, model, _pause):
    is_anthropic = model.startswith("claude")
    model = f"{'anthropic' if is_anthropic else 'openai'}/{model}"
    settings = [{"name": model, "edit_format": "diff", "cache_control": is_anthropic}]
    files = {"notes.txt": prose(55_000), "a.txt": f"x = 0\n{prose(5000)}\n"}
    files[".aider.model.settings.yml"] = json.dumps(settings)
    edit = "a.txt\n```\n<<<<<<< SEARCH\nx = {}\n=======\nx = {}\n>>>>>>> REPLACE\n```\n"
    answers = [answer for n in range(4) for answer in (edit.format(n, n + 1), f"ok {n}")]
    typed = "".join(f"{steps(say(answer))} {os.urandom(8).hex()}\n" for answer in answers)
    unwanted = (
        "check-update show-release-notes analytics pretty fancy-input git show-model-warnings"
    )
    flags = [*(f"--no-{word}" for word in unwanted.split()), "--yes-always", "--cache-prompts"]
    env = {"OPENAI_API_BASE": f"{url}/v1", "ANTHROPIC_API_BASE": url}
    env.update(OPENAI_API_KEY="none", ANTHROPIC_API_KEY="none")
    with client_folder(files) as (folder, run):
        argv = [rig.ROOT / "aider/bin/aider", "--model", model, *flags]
        output = run(*argv, "--read", "notes.txt", "a.txt", typed=typed, **env)
        assert (folder / "a.txt").read_text().startswith("x = 4"), output


def hermes(url, model, pause):
    """The rig's Hermes lacks Anthropic's SDK, so it asks the model in the chat dialect."""
    model = model.replace("claude-", "chat-")  # Under Claude's name, the cache would need marks.
    entry = {"provider": "custom", "base_url": f"{url}/v1", "api_key": "none", "default": model}
    # A review would race with the exit of Hermes, and so be counted in only some runs.
    config = {"model": {**entry, "context_length": 200_000}}
    config["skills"] = {"creation_nudge_interval": 0}
    files = {f"{n}.txt": prose(3000) for n in range(15)}
    with client_folder({**files, ".hermes/config.yaml": json.dumps(config)}) as (_, run):
        for numbers in (range(10), range(10, 13), range(13, 15)):
            if numbers[0]:
                pause()
            task = steps(*(call("read_file", path=f"{n}.txt") for n in numbers), say("all-done"))
            flags = ["--continue"] if numbers[0] else []
            output = run(rig.ROOT / "hermes/bin/hermes", "chat", "-Q", *flags, "-q", task)
            assert "all-done" in output, output


# == The table =====================================================================================


def requests_of(action, *arguments):
    log = rig.ModelLog()
    action(*arguments)
    time.sleep(0.5)  # An agent may ask for a title after its answer.
    return log.requests()


def cost(requests):
    return sum(each["size"] - each["cached"] * (1 - CACHED_PRICE) for each in requests)


def compare(bridge, workload):
    """The requests that reach the model through that bridge, and those that reach it directly."""
    client = Chatter(bridge)
    through = requests_of(workload, client)
    shown = json.dumps(through)
    samples = [("system prompt", client.sent[0][0]["content"])]
    samples += [("tools", each["function"]["description"]) for each in client.tools]
    for what, text in samples:
        if text[:20] not in shown:
            raise UnableError(f"the model was not shown the client's {what}")
    return through, requests_of(send_directly, client, through[-1]["path"])


def metered(hab, name):
    totals = hab.status()["agents"][name]
    return [totals[f"{key}_tokens"] for key in ("input", "cached", "output", "estimated")]


def counted(requests):
    """The model's own counts. Only Gemini's dialect leaves thoughts out of an answer's tokens."""
    answered = [each for each in requests if each["size"]]
    output = sum(TOKENS_OUT + TOKENS_THOUGHT * ("contents" in each["body"]) for each in answered)
    return [*(sum(each[key] for each in answered) for key in ("size", "cached")), output]


MADE_UP = {"new": new_chats, "replay": replays, "long": long_turns}
REAL_CLIENTS = {"Aider": aider, "Hermes": hermes}


class Report:
    def __init__(self):
        self.ratios = {}  # by agent, workload and bridge
        self.meters = {}  # by agent: the counts of hab, and those of the model
        self.notes = []

    def add(self, key, through, direct):
        self.ratios[key] = cost(through) / cost(direct)
        sides = (f"{cost(side):,.0f} in {len(side)} requests" for side in (through, direct))
        print(*key, ", directly ".join(sides), file=sys.stderr, flush=True)

    def measure(self, name):
        for title, workload in MADE_UP.items():
            is_long = workload is long_turns
            with serve(name, limits=SOON_IDLE if is_long else None) as hab:
                through, direct = compare(hab, workload)
                self.add((name, title, "hab"), through, direct)
                if is_long:
                    self.meters[name] = metered(hab, name), counted(through)
            with Bridge("acp2api", name) as bridge:
                try:
                    self.add((name, title, "acp2api"), *compare(bridge, workload))
                except (UnableError, TimeoutError) as error:
                    self.notes.append(f"acp2api on {name}, {title}: {error}")
        for title, client in REAL_CLIENTS.items() if name in WITH_REAL_CLIENTS else ():
            with serve(name, limits=SOON_IDLE if client is hermes else None) as hab:
                through = requests_of(client, hab.url, hab.model, lambda: await_idle(hab))
            model = "claude-direct" if through[-1]["path"].endswith("/messages") else "direct"
            direct = requests_of(client, rig.MODEL_URL, f"{model}-{title}", lambda: None)
            self.add((name, title, "hab"), through, direct)

    def show(self):
        columns = [(title, "hab") for title in (*MADE_UP, *REAL_CLIENTS)]
        columns += [(title, "acp2api") for title in MADE_UP]
        print(f"{'':14}{'through hab':40}through acp2api")
        print(f"{'':10}" + "".join(f"{title:>8}" for title, _ in columns))
        for name in self.meters:
            cells = (self.ratios.get((name, *column)) for column in columns)
            print(f"{name:10}" + "".join(f"{c:8.2f}" if c else f"{'-':>8}" for c in cells))
        gains = [
            ratio / self.ratios[name, title, "hab"]
            for (name, title, bridge), ratio in self.ratios.items()
            if bridge == "acp2api"
        ]
        if gains:
            print(f"acp2api over hab, geometric mean of {len(gains)}: {geometric_mean(gains):.2f}")
        print(*self.notes, "", sep="\n")
        print("Tokens of the long workload, by hab's meter and by the model's own count")
        titles = "".join(f"{title:>10}{'model':>10}" for title in ("input", "cached", "output"))
        print(f"{'':10}{titles}{'estimated':>11}")
        for name, ((*ours, estimated), theirs) in self.meters.items():
            pairs = "".join(f"{a:10,}{b:10,}" for a, b in zip(ours, theirs))
            print(f"{name:10}{pairs}{estimated:11,}")


if __name__ == "__main__":
    names = sys.argv[1:] or NINE
    if not set(NINE) >= set(names):
        sys.exit(__doc__)
    if not rig.inside():
        sys.exit(rig.obstacle() or rig.run([sys.executable, __file__, *names]))
    report = Report()
    for name in names:
        report.measure(name)
    report.show()
