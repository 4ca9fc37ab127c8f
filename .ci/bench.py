"""Measures hab's time and memory, inside the rig (see rig.py). Figures are medians.

    python .ci/bench.py [--beside FILE] [--rounds N] [--quick] [PART...]

These parts run by default:
    check       the time of hab's check of each agent
    fake        beside acp2api, on the fake agent; hab runs on the rig's Python and on this one
    real        beside acp2api, on six real agents: first tokens, bytes and a tool loop
    usage       the usage log, `hab usage` and the page, with logs of up to a million lines

These parts run only if they are named:
    batch       beside acp2api, 200 short requests, eight at a time, on Copilot and Claude
    endpoints   hab alone: each endpoint, a tool round, 64 streams, growth with the history
    features    hab alone: seeding, failover, custom tools, documents, schemas, `run`
    soak        20,000 requests, with agents killed and clients dropped; fails on a leak
    memory      all agents at rest, and each real agent over 200 conversations
    model       a real small model, through hab and directly (see bench_model.py)

--beside adds another hab.py to `fake`, `real` and `batch`. --rounds repeats `real` and `batch`.
--quick makes the counts small, to show only that each part runs.
$AGENTS names the real agents to use, such as "copilot qwen". bench_cost.py measures tokens.
hab runs the fake agent with `settle_ms: 0`, because acp2api does not wait for trailing text.
"""

import argparse
import base64
import collections
import contextlib
import datetime
import functools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import bench_model
import rig
from served import NINE, SIX

from test_hab import (
    FAKE_ARGS,
    Client,
    Hab,
    assistant,
    eventually,
    results,
    script,
    system,
    tool,
    user,
)

HAB = rig.HERE.parent / "hab.py"
FAKE = {"command": sys.executable, "args": FAKE_ARGS}
AS_MODEL = {"permissions": "deny", "settle_ms": 0}
NAMED = os.environ.get("AGENTS", "").split()
REAL = NAMED or SIX
OPTIONS = argparse.Namespace()  # The command line fills this.
OWN_PYTHON = os.environ.get("OWN_PYTHON", sys.executable)  # the one that this was started with
BOOT_SECS, PAUSE_SECS = 8, 1  # before the first request, and between conversations
SPARE_MEGABYTES = 2000  # A batch sends nothing while the machine has less memory than this.
CHECKED = re.compile(r"The check of \w+: (\w+) in ([\d.]+) s")  # a line of hab's log


def count_of(usual):
    return max(1, usual // 25) if OPTIONS.quick else usual


def cpu(pid):
    """Milliseconds that a process has run."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e6


def memory(pid, key="VmRSS", file="status"):
    """In MB; 0 for a process that has gone."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/{file}").read_text().split(f"{key}:")[1].split()[0]) / 1024
    return 0


def descendants(pid):
    listing = subprocess.run(["ps", "-eo", "pid=,ppid="], capture_output=True, text=True).stdout
    pairs, found = [tuple(map(int, line.split())) for line in listing.splitlines()], [pid]
    for parent in found:
        found += [child for child, its_parent in pairs if its_parent == parent]
    return found[1:]


def timed(action):
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


class Bridge(Client):
    """hab, acp2api or another hab.py ("other"), with one agent, started in the same way.

    Unless they are given a `state` folder, all bridges share the one in the rig's HOME.
    """

    timeout = 120

    def __init__(self, kind, name, program=(sys.executable, HAB), state=None):
        self.kind = kind
        self.model = name
        self.program = program
        self.env = {**os.environ, "XDG_STATE_HOME": str(state or Path.home() / "state")}
        if kind == "other":
            self.program = [OPTIONS.beside if word == HAB else word for word in program]
            self.env["PYTHONPATH"] = os.path.dirname(OPTIONS.beside)  # for `-m hab`

    def command(self, work):
        command, *args = rig.AGENTS[self.model]["argv"] if self.model in rig.AGENTS else [None]
        agent = {"command": command, "args": args} if command else FAKE
        if self.kind != "acp2api":
            agent = agent if command else {**agent, **AS_MODEL}
            config = {"port": self.port, "agents": {self.model: agent}}
            program = self.program
        else:
            config = {"server": {"host": "127.0.0.1", "port": self.port, "cwd": work}}
            config["agents"] = [{"name": self.model, "type": "general", **agent}]
            program = ["acp2api"]
        Path(work, "config.json").write_text(json.dumps(config))
        return [*program, "--config", f"{work}/config.json"]

    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.work = tempfile.TemporaryDirectory()
        argv, self.log = self.command(self.work.name), Path(self.work.name, "log")
        began = time.perf_counter()
        with self.log.open("wb") as log:
            how = {"stdout": log, "stderr": log, "cwd": self.work.name, "env": self.env}
            self.process = subprocess.Popen(argv, **how)
        self.pid = self.process.pid
        eventually(self.healthy)
        self.start_ms = (time.perf_counter() - began) * 1000
        return self

    def healthy(self):
        with contextlib.suppress(ConnectionError):
            return self.request("GET", "/health").status == 200

    def __exit__(self, *_):
        children = descendants(self.pid)
        self.process.terminate()
        stop_ms = timed(self.process.wait)
        for pid in children:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self.work.cleanup()
        assert self.kind != "hab" or stop_ms < 3000, f"hab took {stop_ms:.0f} ms to stop"

    def first_token(self, earlier=(), **more):
        self.messages = [*earlier, user(f"What is {random.random()} squared?")]
        began = time.perf_counter()
        with self.begin(self.messages, stream=True, **more) as connection:
            lines = [(time.perf_counter(), line) for line in connection.getresponse()]
        times = [(at - began) * 1000 for at, line in lines if b'"ok"' in line]
        if not times:
            print(f"{self.kind} gave no answer from {self.model}: {lines!r:.900}", flush=True)
        assert times or self.kind != "hab"
        return times[0] if times else None

    def tool_loop(self, rounds):
        """Milliseconds for that many rounds and the answer, or None if it cannot do them."""
        steps = [f"[[call tool0 k=v{n}]]" for n in range(rounds)]
        messages = [SYSTEM, user(f"{random.random()} {'[[then]]'.join(steps)}")]
        began = time.perf_counter()
        for done in range(rounds + 1):
            answer = self.chat(messages, tools=TOOLS, stream=True)
            if answer.error or len(answer.calls) != (done < rounds):
                print(f"{self.kind} on {self.model} stopped at round {done}: {answer.raw[-200:]!r}")
                assert self.kind != "hab"
                return None
            messages += results(answer.message)
        return (time.perf_counter() - began) * 1000

    def cost(self, path, body, count):
        """Milliseconds of the clock and of the bridge's CPU, for each of `count` requests."""
        data = json.dumps({"model": self.model, **body}).encode()
        with self.connect() as connection:

            def ask():
                self.send(connection, "POST" if body else "GET", path, data if body else None)
                response = connection.getresponse()
                self.last = response.read()
                assert response.status == 200, self.last

            before = cpu(self.pid)
            clock = median(timed(ask) for _ in range(count))
            return clock, (cpu(self.pid) - before) / count


class Table:
    """Figures of each bridge; lower is better. A ratio is another bridge's figure over hab's."""

    def __init__(self):
        self.rows = collections.defaultdict(lambda: collections.defaultdict(list))

    def add(self, row, bridge, value):
        if value is not None:
            self.rows[row][bridge.kind].append(value)

    def show(self, groups=()):
        ratios = {kind: {} for kind in kinds()[1:]}
        print(f"{'':44}{'hab':>10}" + "".join(f"{kind:>10}{'ratio':>8}" for kind in ratios))
        for row, figures in sorted(self.rows.items()):
            ours = median(figures["hab"])
            line = f"{row:44}{ours:10.2f}"
            for kind, found in ratios.items():
                if figures[kind]:
                    found[row] = median(figures[kind]) / ours
                    line += f"{median(figures[kind]):10.2f}{found[row]:8.2f}"
                else:
                    line += f"{'failed':>10}{'':8}"
            print(line)
        for group in groups:
            line = f"{f'{group}, geometric mean':54}"
            for by_row in ratios.values():
                found = [ratio for row, ratio in by_row.items() if row.startswith(group)]
                line += f"{f'of {len(found)}':>10}"
                line += f"{geometric_mean(found):8.2f}" if found else " " * 8
            print(line)


def kinds():
    return ["hab", "acp2api", *["other"] * bool(OPTIONS.beside)]


def alternating(name, rounds, program=(sys.executable, HAB)):
    if name in rig.AGENTS:
        check_time(name)  # A hab that finds a verdict in its state folder makes no check.
    for _ in range(rounds):
        for kind in kinds():
            with Bridge(kind, name, program) as bridge:
                yield bridge
                assert kind != "hab" or not CHECKED.search(bridge.log.read_text())


@functools.cache
def check_time(name):
    """Have hab check an agent. Returns the check's seconds, and those until the first answer."""
    with Bridge("hab", name) as bridge:
        waited = bridge.first_token() / 1000
        found = eventually(lambda: CHECKED.search(bridge.log.read_text()))
        assert found[1] == "passed", bridge.log.read_text()
    return float(found[2]), waited


def check():
    print(f"{'Seconds, with an empty state folder':60}{'check':>10}{'answer':>10}")
    for name in NAMED or NINE:
        show(name, check_time(name))


def batch():
    """Each request is a new chat, as when a script labels the rows of a table."""
    table, count = Table(), count_of(200)
    for name in NAMED or ("copilot", "claude"):
        for bridge in alternating(name, OPTIONS.rounds):
            bridge.first_token()
            sizes = []

            def ask(n, bridge=bridge, sizes=sizes):
                if memory(".", "MemAvailable", "meminfo") < SPARE_MEGABYTES:
                    return "not sent, for want of memory"
                if n % 25 == 7:
                    pids = [bridge.pid, *descendants(bridge.pid)]
                    sizes.append(sum(memory(pid, "Pss", "smaps_rollup") for pid in pids))
                answer = bridge.chat([system("Label the row."), user(f"[[say row-{n}]]")])
                return "right" if f'row-{n}"' in answer.raw else f"status {answer.status}"

            began = time.perf_counter()
            with ThreadPoolExecutor(8) as pool:
                endings = collections.Counter(pool.map(ask, range(count)))
            seconds = time.perf_counter() - began
            print(f"{bridge.kind} on {name}: {dict(endings)} in {seconds:.1f} s", flush=True)
            assert endings["right"] == count or bridge.kind != "hab"
            if endings["right"] == count:
                table.add(f"{count} requests, s: {name}", bridge, seconds)
                table.add(f"most MB (PSS) with the agent: {name}", bridge, max(sizes))
    table.show()


def real():
    """The first token of each kind of request, the bytes that a model gets, and a tool loop."""
    table = Table()
    groups = ("bytes", "first request", "one line", "like Hermes", "continued", "replay", "loop")
    for name in REAL:
        for bridge in alternating(name, OPTIONS.rounds):

            def add(group, value, bridge=bridge):
                table.add(f"{group}: {bridge.model}", bridge, value)

            time.sleep(BOOT_SECS)
            add("first request", bridge.first_token())
            for _ in range(count_of(3)):
                time.sleep(PAUSE_SECS)
                model = rig.ModelLog()
                add("one line", bridge.first_token())
                add("bytes", model.size())
            bridge.first_token([SYSTEM], tools=TOOLS)
            for _ in range(count_of(3)):
                time.sleep(PAUSE_SECS)
                add("like Hermes", bridge.first_token([SYSTEM], tools=TOOLS))
            time.sleep(PAUSE_SECS)
            for _ in range(count_of(3)):
                add(
                    "continued",
                    bridge.first_token([*bridge.messages, assistant("ok")], tools=TOOLS),
                )
            for _ in range(count_of(3)):
                add("loop", bridge.tool_loop(10))
            for _ in range(count_of(3)):
                time.sleep(PAUSE_SECS)
                add("replay", bridge.first_token([SYSTEM, *history(25_000)]))
    table.show(groups)


def fake():
    path = "/v1/chat/completions"
    hello = {"messages": [user("Hello")], "stream": True}
    hermes = {**hello, "messages": [SYSTEM, user("Hello")], "tools": TOOLS}
    flood = {"messages": [user(script(["flood", 50_000, "word "]))], "stream": True}
    # As a module, like the installed command, hab starts from its cached bytecode.
    for program in ([sys.executable, HAB], [OWN_PYTHON, HAB], [sys.executable, "-m", "hab"]):
        table = Table()
        for bridge in alternating("fake", count_of(5), program):
            table.add("start, ms", bridge, bridge.start_ms)
            bridge.cost(path, hello, 20)
            table.add("resident memory, MB", bridge, memory(bridge.pid))
            table.add("CPU for a request, ms", bridge, bridge.cost(path, hello, 300)[1])
            table.add("CPU for one like Hermes's, ms", bridge, bridge.cost(path, hermes, 100)[1])
            table.add("50,000 chunks, ms", bridge, bridge.cost(path, flood, 3)[0])
            assert bridge.last.count(b"word ") == 50_000
        print(*program)
        table.show()


def history(size, count=100):
    """Messages of about `size` bytes in all, each the same in every dialect."""
    text = ('Line of "text", naïve.\n' * (size // count))[: size // count * 3 // 4]
    return [{"role": ("user", "assistant")[n % 2], "content": f"{n} {text}"} for n in range(count)]


def bodies(messages, tools):
    specs = [entry["function"] for entry in tools]
    anthropic = [{**spec, "input_schema": spec["parameters"], "parameters": None} for spec in specs]
    yield "chat/completions", {"messages": messages, "tools": tools}
    yield "completions", {"messages": messages}
    yield "responses", {"input": messages, "tools": [{"type": "function", **s} for s in specs]}
    yield "messages", {"messages": messages, "tools": anthropic, "max_tokens": 10**6}


TOOLS = [tool(f"tool{n}", ["k", *"abcdefg"], description="Does a thing. " * 100) for n in range(17)]
SYSTEM = {"role": "system", "content": "Follow the rule in this line, with care.\n" * 500}


def tool_rounds(bridge, count=200):
    """A tool loop with a request like Hermes's; returns one round's clock and CPU."""
    steps = [["call", ["tool0", {"k": str(n)}]] for n in range(count + 1)]
    messages = [*history(25_000), user(script(*steps))]
    messages += results(bridge.chat(messages, tools=TOOLS).message)
    before, clocks = cpu(bridge.pid), []
    for _ in range(count):
        began = time.perf_counter()
        messages += results(bridge.chat(messages, tools=TOOLS, stream=True).message)
        clocks.append((time.perf_counter() - began) * 1000)
    return median(clocks), (cpu(bridge.pid) - before) / count


def show(row, figures):
    print(f"{row:60}" + "".join(f"{figure:10.2f}" for figure in figures), flush=True)


def endpoints():
    print(f"{'':60}{'clock ms':>10}{'CPU ms':>10}")
    sizes = {"one line": ([], [], 400), "55 KB": (history(25_000), TOOLS, 100)}
    sizes["550 KB"] = (history(500_000, 1000), TOOLS, 20)
    with Bridge("hab", "fake") as bridge:
        bridge.chat("warm")
        for size, (earlier, tools, count) in sizes.items():
            for path, body in bodies([*earlier, user("Hello")], tools):
                for stream in (False, True):
                    figures = bridge.cost(f"/v1/{path}", {**body, "stream": stream}, count)
                    show(f"{size}, {path}, {'streamed' if stream else 'whole'}", figures)
        for path, body in bodies([user(script(["drip", 1000, "word "]))], []):
            figures = bridge.cost(f"/v1/{path}", {**body, "stream": True}, 1)
            show(f"1,000 chunks that come one by one, {path}", figures)
        show("models, cached", bridge.cost("/v1/models", {}, 1000))
        show("a tool round: 55 KB, 100 messages and up", tool_rounds(bridge, 40))
        prompt, before = script(["flood", 1000, "word "]), cpu(bridge.pid)
        with ThreadPoolExecutor(64) as pool:
            clock = timed(
                lambda: list(pool.map(lambda p: bridge.chat(p, stream=True).text, [prompt] * 64))
            )
        show("64 streams of 1,000 chunks at once", (clock, cpu(bridge.pid) - before))
    for megabytes in (1, 10, 60):
        with Bridge("hab", "fake") as bridge:
            bridge.chat("warm")
            body = {"messages": [*history(megabytes * 10**6, megabytes * 100), user("Hello")]}
            size = len(json.dumps(body)) / 2**20
            idle = memory(bridge.pid)
            figures = bridge.cost("/v1/chat/completions", body, 2)
            times = (memory(bridge.pid, "VmHWM") - idle) / size
            show(f"{size:.1f} MiB of history (memory peaks at {times:.1f} times that)", figures)


def feature_requests(scale):
    """Each (name, path, body), with inputs of about `scale` items."""
    item = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    patterned = {"type": "object", "properties": {"day": {"pattern": r"^\d{4}-"}}}
    rows = [{"day": f"{1000 + n}-01-02"} for n in range(scale)]
    asking = [user(script(["say", json.dumps(rows)]))]
    for name, items in (("schema", item), ("schema with a pattern", patterned)):
        schema = {"type": "array", "items": items, "uniqueItems": True}
        form = {"type": "json_schema", "schema": schema}
        chat = {"response_format": {"type": "json_schema", "json_schema": form}}
        yield name, "chat/completions", {"messages": asking, **chat}
        yield name, "responses", {"input": asking, "text": {"format": form}}
        yield name, "messages", {"messages": asking, "output_config": {"format": form}}
    text = "A line of the document, with naïve words.\n" * scale * 10
    file = {"filename": "a.txt", "file_data": base64.b64encode(text.encode()).decode()}
    document = {"type": "document", "source": {"type": "text", "data": text}}
    yield "document", "chat/completions", {"messages": [user([{"type": "file", "file": file}])]}
    yield "document", "responses", {"input": [user([{"type": "input_file", **file}])]}
    yield "document", "messages", {"messages": [user([document])]}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: LINE+\n" * 20}
    custom = [
        {"type": "custom", "name": f"c{n}", "format": grammar} for n in range(scale // 10 + 1)
    ]
    yield "custom tools", "responses", {"input": "Hello", "tools": custom}
    for path, body in bodies([*history(scale * 250, scale * 2), user("Hello")], []):
        yield "seeded history", path, {**body, "model": "acp/claude"}
        yield "failover past a dead agent", path, {**body, "model": "either"}


def features():
    """The fake agent stands in for Claude too, so these are hab's own costs."""
    agents = {
        "fake": {**FAKE, **AS_MODEL},
        "claude": FAKE,
        "dead": {**AS_MODEL, "command": "false"},
    }
    print(f"{'':60}{'clock ms':>10}{'CPU ms':>10}")
    with Hab({"agents": agents, "models": {"either": ["acp/dead", "acp/fake"]}}) as server:
        bridge = Bridge("hab", "fake")
        bridge.port = server.port
        bridge.pid = server.process.pid
        for scale in (5, 5000):
            for name, path, body in feature_requests(scale):
                show(f"{name}, {scale} items, {path}", bridge.cost(f"/v1/{path}", body, 7))
    for name in REAL:
        argv = [sys.executable, HAB, "run", "echo", "--model", f"acp/{name}"]
        subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)  # This run makes the check.
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as running:
            show(f"`run` on {name}, until the client has started", [timed(running.stdout.readline)])


def write_usage(state, lines, days):
    """A usage log of other habs, with that many lines spread over the last days."""
    (state / "hab").mkdir()
    for ago in reversed(range(days)):
        day = str(datetime.date.today() - datetime.timedelta(ago))
        with (state / f"hab/usage-{day[:7]}.jsonl").open("a") as log:
            for n in range(lines // days):
                entry = {"v": 1, "time": f"{day}T00:00:00+0000", "hab": f"{n // 500:08}"}
                entry.update(agent=("fake", *SIX)[n % 7], model=f"model-{n % 3}")
                entry.update(input_tokens=20_000, cached_tokens=n % 20_000, output_tokens=n % 900)
                print(json.dumps(entry, separators=(",", ":")), file=log)


def usage():
    print(f"{'':60}{'clock ms':>10}{'CPU ms':>10}")
    million, hello = count_of(10**6), {"messages": [user("Hello")]}
    for lines, days in ((0, 1), (1000, 10), (million, 100), (million, 1)):
        print(f"A log of {lines:,} lines, over {days} day{'s' * (days > 1)}")
        with tempfile.TemporaryDirectory() as state:
            write_usage(Path(state), lines, days)
            bridge = Bridge("hab", "fake", state=state)
            for asked in sorted({7, max(7, days)}):
                argv = [*bridge.program, "usage", "--json", "--days", str(asked)]
                began = time.perf_counter()
                output = subprocess.check_output(argv, env=bridge.env)
                show(f"  hab usage --days {asked}", [(time.perf_counter() - began) * 1000])
            assert sum(row["input_tokens"] for row in json.loads(output)) == lines * 20_000
            with bridge:
                show("  start", [bridge.start_ms])
                bridge.chat("warm")
                show("  a request", bridge.cost("/v1/chat/completions", hello, count_of(300)))
                for title, path in (("status", "/v1/status"), ("page", "/")):
                    show(f"  the first {title}", bridge.cost(path, {}, 1))
                    show(f"  a later {title}", bridge.cost(path, {}, count_of(100)))
                show("  most resident memory, MB", [memory(bridge.pid, "VmHWM")])


def soak_request(server, n):
    """One conversation of a random kind; returns how it ended. A wrong answer raises."""
    chance, word = random.Random(n), f"<{n}>"
    kind, stream = (
        chance.choices(("plain", "tool", "drop", "kill"), (80, 12, 7.9, 0.1))[0],
        n % 2 == 0,
    )
    if kind == "drop":
        with server.begin(script(["say", word], ["hang"]), stream=True) as connection:
            if stream:
                connection.getresponse().close()
        return "dropped"
    if kind == "kill":
        for pid in descendants(server.process.pid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    messages, expected = [user(script(["say", word], ["say", word]))], word * 2
    how = {"stream": stream, "tools": TOOLS[:1] * (kind == "tool")}
    if kind == "tool":
        messages = [user(script(["call", ["tool0", {"k": word}]]))]
    answer = server.chat(messages, **how)
    if kind == "tool" and not answer.error:
        assert answer.calls == [["tool0", {"k": word}]], answer.raw
        answer, expected = server.chat(messages + results(answer.message), **how), word
    if answer.error:
        # A held call's connection may be seen to close before the process is seen to end.
        assert answer.error["code"] in ("agent_lost", "stream_broken"), answer.raw
        return "502, the agent was killed"
    assert answer.text.removeprefix("RESULT ").removeprefix("REPLAY ") == expected, answer.raw
    return "right"


def soak():
    config = {"agents": {"fake": {**FAKE, **AS_MODEL}}}
    with Hab(config, limits={"IDLE_SECS": 1, "PARKED_SECS": 5}) as server:
        pid = server.process.pid

        def at_rest():
            eventually(lambda: not descendants(pid) and not server.holds()["sessions"])
            time.sleep(1)
            files = len(os.listdir(f"/proc/{pid}/fd"))
            return {**server.holds(), "files": files, "children": len(descendants(pid))}, memory(
                pid
            )

        def load(numbers):
            began = time.perf_counter()
            with ThreadPoolExecutor(64) as pool:
                endings = collections.Counter(pool.map(lambda n: soak_request(server, n), numbers))
            print(f"{dict(endings)} in {time.perf_counter() - began:.0f} s")
            held, megabytes = at_rest()
            print(f"then at rest: {held}, {megabytes:.1f} MB")
            return held, megabytes

        server.chat("warm")
        half = count_of(10_000)
        held_at_first, _ = at_rest()
        _, peak = load(range(half))  # Python keeps the memory that 64 requests at once need.
        held, megabytes = load(range(half, 2 * half))
        assert held == held_at_first, held_at_first
        assert megabytes - peak < 1 or OPTIONS.quick  # A quick run ends before memory is level.


def agents_memory():
    state = {"XDG_STATE_HOME": str(Path.home() / "state")}
    with Hab(env=state) as server:  # This hab makes the checks, so that the next makes none.
        server.timeout = 120
        for name in REAL:
            assert server.chat("warm", model=f"acp/{name}").text == "ok"
    with Hab(env=state) as server:
        server.timeout = 120

        def show_total(when):
            pids = [server.process.pid, *descendants(server.process.pid)]
            total = sum(memory(pid, "Pss", "smaps_rollup") for pid in pids)
            show(f"MB (PSS) with every agent on PATH, {when}", [total])

        time.sleep(20)
        show_total("20 s after start")
        show("the first list of models, ms", [timed(lambda: server.request("GET", "/v1/models"))])
        time.sleep(20)
        show_total("20 s after that")
        for name in REAL:
            bridge = Bridge("hab", name)
            bridge.port = server.port
            show(f"first token of the first request to {name}, ms", [bridge.first_token()])
    print("MB of an agent and its children, after 1, 10, 50, 100, 150 and 200 conversations")
    for name in REAL:
        check_time(name)
        with Bridge("hab", name) as bridge:
            figures = []
            for n in range(1, count_of(200) + 1):
                bridge.first_token()
                if n in (1, 10, 50, 100, 150, 200):
                    time.sleep(PAUSE_SECS)
                    figures.append(sum(map(memory, descendants(bridge.pid))))
            print(f"{name:10}" + "".join(f"{figure:8.0f}" for figure in figures), flush=True)


USUAL_PARTS = {"check": check, "fake": fake, "real": real, "usage": usage}
PARTS = {
    **USUAL_PARTS,
    "batch": batch,
    "endpoints": endpoints,
    "features": features,
    "soak": soak,
    "memory": agents_memory,
    "model": bench_model.run,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--beside", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("parts", nargs="*")
    parts = parser.parse_args(namespace=OPTIONS).parts or USUAL_PARTS
    if not set(PARTS) >= set(parts):
        sys.exit(__doc__)
    if OPTIONS.beside and os.path.basename(OPTIONS.beside) != "hab.py":
        sys.exit("--beside takes a file that is named hab.py")
    if rig.inside():
        for part in parts:
            print(f"\n== {part}", flush=True)
            PARTS[part]()
    elif rig.obstacle():
        sys.exit(rig.obstacle())
    else:
        if "model" in parts:
            rig.install()
            bench_model.install()
        python = ["env", f"OWN_PYTHON={sys.executable}", str(rig.ROOT / "python/bin/python")]
        sys.exit(rig.run([*python, __file__, *sys.argv[1:]]))
