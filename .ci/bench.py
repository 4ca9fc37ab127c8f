"""Measures hab, inside the rig (see rig.py). Figures are medians.

    python .ci/bench.py [PART...]

    real        beside acp2api, on the six real agents (about ten minutes)
    fake        beside acp2api, on the fake agent
    endpoints   hab alone: each endpoint, a tool round, 64 streams, growth with the history
    soak        20,000 requests, with agents killed and clients dropped; fails on a leak
    memory      each real agent's memory over 200 conversations

$AGENTS narrows `real` and `memory` to some agents, such as "copilot qwen".
hab runs the fake agent with `settle_ms: 0`, because acp2api does not wait for trailing text.
"""

import collections
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

import rig

if __name__ == "__main__" and not rig.inside():
    sys.exit(
        rig.obstacle() or rig.run([str(rig.ROOT / "python/bin/python"), __file__, *sys.argv[1:]])
    )

from test_hab import FAKE_ARGS, Client, Hab, eventually, results, script, tool, user

FAKE = {"command": sys.executable, "args": FAKE_ARGS}
AS_MODEL = {"permissions": "deny", "settle_ms": 0}
REAL = os.environ.get("AGENTS", "copilot opencode claude gemini codex qwen").split()
BOOT_SECS, PAUSE_SECS = 8, 2  # before the first request, and between conversations


def cpu(pid):
    """Milliseconds that a process has run."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e6


def memory(pid, key="VmRSS"):
    """In MB; 0 for a process that has gone."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{key}:")[1].split()[0]) / 1024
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
    """hab or acp2api, with one agent, started in the same way."""

    timeout = 120

    def __init__(self, kind, name):
        self.kind, self.model = kind, name

    def command(self, work):
        command, *args = rig.AGENTS[self.model]["argv"] if self.model in REAL else [None]
        agent = {"command": command, "args": args} if command else FAKE
        if self.kind == "hab":
            agent = agent if command else {**agent, **AS_MODEL}
            config = {"port": self.port, "agents": {self.model: agent}}
            program = [sys.executable, rig.HERE.parent / "hab.py"]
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
        argv, quiet = self.command(self.work.name), subprocess.DEVNULL
        began = time.perf_counter()
        self.process = subprocess.Popen(argv, stdout=quiet, stderr=quiet, cwd=self.work.name)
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

    def first_token(self):
        began = time.perf_counter()
        with self.begin(f"What is {random.random()} squared?", stream=True) as connection:
            lines = [(time.perf_counter(), line) for line in connection.getresponse()]
        times = [(at - began) * 1000 for at, line in lines if b'"ok"' in line]
        if not times:
            print(f"{self.kind} gave no answer from {self.model}: {lines!r:.900}", flush=True)
        assert times or self.kind != "hab"
        return times[0] if times else None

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
    """Figures of both bridges; lower is better."""

    def __init__(self):
        self.rows = collections.defaultdict(lambda: {"hab": [], "acp2api": []})

    def add(self, row, bridge, value):
        if value is not None:
            self.rows[row][bridge.kind].append(value)

    def show(self, groups=()):
        ratios = {}
        print(f"{'':44}{'hab':>10}{'acp2api':>10}{'ratio':>8}")
        for row, figures in sorted(self.rows.items()):
            ours, theirs = median(figures["hab"]), median(figures["acp2api"])
            ratios[row] = theirs / ours
            print(f"{row:44}{ours:10.2f}{theirs:10.2f}{ratios[row]:8.1f}")
        for group in groups:
            mean = geometric_mean(ratio for row, ratio in ratios.items() if row.startswith(group))
            print(f"{group + ', geometric mean':64}{mean:8.1f}")


def alternating(name, rounds):
    for _ in range(rounds):
        for kind in ("hab", "acp2api"):
            with Bridge(kind, name) as bridge:
                yield bridge


def real():
    table, groups = Table(), ("bytes to the model", "first request, ms", "new conversation, ms")
    for name in REAL:
        for bridge in alternating(name, 3):
            time.sleep(BOOT_SECS)
            table.add(f"{groups[1]}: {name}", bridge, bridge.first_token())
            for _ in range(5):
                time.sleep(PAUSE_SECS)
                model = rig.ModelLog()
                table.add(f"{groups[2]}: {name}", bridge, bridge.first_token())
                table.add(f"{groups[0]}: {name}", bridge, model.size())
    table.show(groups)


def fake():
    table, path = Table(), "/v1/chat/completions"
    flood = {"messages": [user(script(["flood", 50_000, "word "]))], "stream": True}
    for bridge in alternating("fake", 7):
        table.add("start, ms", bridge, bridge.start_ms)
        hello = {"messages": [user("Hello")], "stream": True}
        bridge.cost(path, hello, 20)
        table.add("resident memory, MB", bridge, memory(bridge.pid))
        table.add("CPU for a request, ms", bridge, bridge.cost(path, hello, 300)[1])
        table.add("50,000 chunks, ms", bridge, bridge.cost(path, flood, 3)[0])
        assert bridge.last.count(b"word ") == 50_000
    table.show()


def history(size, count=100):
    """Messages of about `size` bytes in all, each the same in every dialect."""
    text = ('Line of "text", naïve.\n' * size)[: size // count * 3 // 4]
    return [{"role": ("user", "assistant")[n % 2], "content": f"{n} {text}"} for n in range(count)]


def bodies(messages, tools):
    specs = [entry["function"] for entry in tools]
    anthropic = [{**spec, "input_schema": spec["parameters"], "parameters": None} for spec in specs]
    yield "chat/completions", {"messages": messages, "tools": tools}
    yield "completions", {"messages": messages}
    yield "responses", {"input": messages, "tools": [{"type": "function", **s} for s in specs]}
    yield "messages", {"messages": messages, "tools": anthropic, "max_tokens": 10**6}


TOOLS = [tool(f"tool{n}", ["k", *"abcdefg"], description="Does a thing. " * 100) for n in range(17)]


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


def endpoints():
    def show(row, figures):
        print(f"{row:52}" + "".join(f"{figure:10.2f}" for figure in figures), flush=True)

    print(f"{'':52}{'clock ms':>10}{'CPU ms':>10}")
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
    for megabytes in (1, 10):
        with Bridge("hab", "fake") as bridge:
            bridge.chat("warm")
            body = {"messages": [*history(megabytes * 10**6, megabytes * 1000), user("Hello")]}
            idle, figures = memory(bridge.pid), bridge.cost("/v1/chat/completions", body, 3)
            peak = memory(bridge.pid, "VmHWM") - idle
            show(f"{megabytes} MB of history (memory peaks {peak:.0f} MB over idle)", figures)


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
        assert answer.error["code"] == "agent_lost", answer.raw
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

        server.chat("warm")
        before, began = at_rest(), time.perf_counter()
        with ThreadPoolExecutor(64) as pool:
            endings = collections.Counter(
                pool.map(lambda n: soak_request(server, n), range(20_000))
            )
        print(f"{dict(endings)} in {time.perf_counter() - began:.0f} s")
        after = at_rest()
        print(f"before: {before[0]}, {before[1]:.1f} MB\nafter:  {after[0]}, {after[1]:.1f} MB")
        assert after[0] == before[0] and after[1] - before[1] < 5


def agents_memory():
    print("MB of an agent and its children, after 1, 10, 50, 100, 150 and 200 conversations")
    for name in REAL:
        with Bridge("hab", name) as bridge:
            figures = []
            for n in range(1, 201):
                bridge.first_token()
                if n in (1, 10, 50, 100, 150, 200):
                    time.sleep(PAUSE_SECS)
                    figures.append(sum(map(memory, descendants(bridge.pid))))
            print(f"{name:10}" + "".join(f"{figure:8.0f}" for figure in figures), flush=True)


PARTS = {"fake": fake, "endpoints": endpoints, "soak": soak, "real": real, "memory": agents_memory}

if __name__ == "__main__":
    if not PARTS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for part in sys.argv[1:] or PARTS:
        print(f"\n== {part}", flush=True)
        PARTS[part]()
