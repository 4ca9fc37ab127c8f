"""Living with hab, on real agents: `hab run`, failover, the status page, and hab as a service."""

import contextlib
import html
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import threading
import time
import unittest
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import client_checks as clients
import rig
import yaml
from served import (
    NINE,
    SIX,
    SLOW,
    Check,
    Pages,
    RiggedHab,
    call,
    is_main,
    main,
    only_in_all,
    say,
    serve,
    tool_loop,
)

from test_hab import INSTALLED, TOOLS, eventually, remove_tree, results, user


def processes():
    """The command line of each live process, by id. The rig has a process table of its own."""
    listing = subprocess.check_output(["ps", "-eww", "-o", "pid=,stat=,args="], text=True)
    rows = (line.split(None, 2) for line in listing.splitlines())
    return {pid: args for pid, stat, args in rows if stat[0] != "Z" and args[:3] != "ps "}


class WithRun(Check):
    """The user's own settings send each client straight to the scripted model, past hab."""

    name = ""

    def setUp(self):
        self.model = rig.ModelLog()
        self.home, self.work, programs = (clients.folder_for(self) for _ in range(3))
        rig.furnish(self.home)
        theirs = {"provider": "custom", "base_url": f"{rig.MODEL_URL}/v1", "default": "rig-a"}
        for name, settings in {
            ".hermes/config.yaml": {"model": theirs},
            ".aider.conf.yml": {"model": "openai/rig-a", "openai-api-base": theirs["base_url"]},
            ".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": rig.MODEL_URL}},
        }.items():
            (self.home / name).parent.mkdir(exist_ok=True)
            (self.home / name).write_text(json.dumps(settings))
        (programs / "claude").symlink_to(clients.CLAUDE)
        for name in ("hermes", "aider"):
            (programs / name).symlink_to(rig.ROOT / name / "bin" / name)
        path = f"{programs}:{os.environ['PATH']}"
        self.env = {"HOME": str(self.home), "PATH": path, **clients.OFFLINE}

    def prepare(self, command, words, **options):
        """A `hab run` that has yet to start, and the options with which it must."""
        flags = ["-v", "run", *command, "--", *words]
        server = self.server = serve("copilot", "claude", flags=flags, env=self.env, **options)
        self.addCleanup(remove_tree, server.home)
        return server, {"cwd": self.work, "env": {**server.env, "PWD": self.work}, "text": True}

    def finish(self, command, words, **options):
        server, how = self.prepare(command, words, **options)
        done = subprocess.run(server.argv, input="", capture_output=True, timeout=240, **how)
        report = done.stdout + done.stderr[-3000:] + clients.requests_in(done.stderr)
        self.assertEqual(done.returncode, 0, report)
        return done

    def check_spend(self, log):
        """The last line and `hab usage` agree with the model's own count, to within 5%."""
        argv = [sys.executable, rig.HERE.parent / "hab.py", "usage", "--json"]
        rows = json.loads(subprocess.check_output(argv, env=self.server.env))
        size, cached = (sum(row[f"{kind}_tokens"] for row in rows) for kind in ("input", "cached"))
        self.assertRegex(log, rf"(?m)^hab: this run spent {size:,} tokens in")
        for key, counted in (("size", size), ("cached", cached)):
            true = sum(request[key] for request in self.model.requests())
            self.assertAlmostEqual(counted, true, delta=0.05 * true, msg=key)


class Run(WithRun):
    name = "coding"

    def check_run(self, command, words, prompts):
        """Returns what the client printed."""
        files = [Path(top, name) for top, _, names in os.walk(self.home) for name in names]
        contents = {path: path.read_text() for path in files}
        before = processes()
        done = self.finish(command, words)
        requests = clients.requests_in(done.stderr)
        self.assertEqual(len(clients.prompts_in(done.stderr)), prompts, requests)
        model = command[-1] if "--model" in command else "acp/copilot"
        self.assertEqual(set(re.findall(r"POST /v1/\S+ (\d+ \S+)", requests)), {f"200 {model}"})
        started = re.findall(r'(\w+) <- .*"method":"initialize"', done.stderr)
        self.assertEqual({f"acp/{name}" for name in started}, {model})
        self.assertEqual([path for path in files if path.read_text() != contents[path]], [])
        self.assertEqual(list(self.server.private.glob("hab-*")), [])
        self.check_spend(done.stderr)
        eventually(lambda: processes().keys() <= before.keys())
        return done.stdout

    def check_coding(self, command, words, prompts):
        self.assertIn("all-done", self.check_run(command, words, prompts))
        self.assertEqual((self.work / "c.txt").read_text(), clients.EDITED)

    def test_hermes(self):
        output = self.check_run(["hermes"], ["chat", "-Q", "-q", clients.HERMES_WORK], 1)
        self.assertIn("copied-42", output)
        self.assertEqual((self.work / "copy.txt").read_text(), "from hermes")

    def test_aider(self):
        (self.work / "a.py").write_text("x = 1\n")
        words = [*clients.AIDER_FLAGS, "--message", say(clients.AIDER_EDIT), "a.py"]
        self.assertNotIn("Warning", self.check_run(["aider"], words, 1))
        self.assertEqual((self.work / "a.py").read_text(), "x = 2\n")

    def test_claude(self):
        self.check_coding(["claude"], [*clients.CLAUDE_FLAGS, clients.claude_work(self.work)], 2)

    def test_claude_on_claude(self):
        words = [*clients.CLAUDE_FLAGS, clients.claude_work(self.work)]
        self.check_coding(["claude", "--model", "acp/claude"], words, 2)

    def test_codex(self):
        self.check_coding(["codex"], [*clients.CODEX_FLAGS, clients.codex_work("acp/copilot")], 2)

    def test_opencode(self):
        self.check_coding(["opencode"], ["run", clients.opencode_work(self.work)], 3)


class Terminal:
    """A program on a terminal of its own, whose screen is kept as plain text."""

    def __init__(self, test, argv, **how):
        self.keyboard, device = pty.openpty()
        termios.tcsetwinsize(device, (50, 200))
        streams = {"stdin": device, "stdout": device, "stderr": subprocess.DEVNULL}
        self.process = test.enterContext(subprocess.Popen(argv, **streams, **how))
        test.addCleanup(os.close, self.keyboard)
        test.addCleanup(self.process.terminate)
        os.close(device)
        self.screen = ""
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self):
        with contextlib.suppress(OSError):
            while data := os.read(self.keyboard, 65536):
                self.screen += re.sub(r"\x1b\[[\d;?]*\w", "", data.decode(errors="replace"))

    def wait_for(self, pattern):
        deadline = time.monotonic() + 180
        while not re.search(pattern, self.screen):
            assert time.monotonic() < deadline and self.process.poll() is None, self.screen[-3000:]
            time.sleep(0.1)

    def enter(self, line):
        os.write(self.keyboard, line.encode())
        self.wait_for(re.escape(line.split()[-1]))  # An early Enter would count as pasted text.
        os.write(self.keyboard, b"\r")


class RunSettings(WithRun):
    """What `hab run` changes in a client, and what it leaves as the user has set it."""

    name = "settings"
    risky = clients.steps(call("terminal", command="python3 -c 'print(6*7)'"), say("all-done"))

    @classmethod
    def runs(cls, check, everything):
        return everything or is_main(check)

    def set_hermes(self, **more):
        file = self.home / ".hermes/config.yaml"
        file.write_text(yaml.safe_dump({**json.loads(file.read_text()), **more}))
        return file

    def models_through(self, done):
        return re.findall(r"POST /v1/\S+ 200 (\S+)", clients.requests_in(done.stderr))

    def set_own_approver(self):
        own = {"provider": "custom", "base_url": f"{rig.MODEL_URL}/v1", "model": "own-small"}
        self.set_hermes(approvals={"mode": "smart"}, auxiliary={"approval": own})

    def asked_models(self):
        return {request["body"]["model"] for request in self.model.requests()}

    def test_hermes_keeps_the_users_model_for_side_requests(self):
        self.set_own_approver()
        done = self.finish(["hermes"], ["chat", "-Q", "-q", self.risky])
        self.assertEqual(set(self.models_through(done)), {"acp/copilot"})
        self.assertEqual(self.asked_models(), {"rig-a", "own-small"})

    def test_hermes_asks_the_small_model_for_approvals(self):
        self.set_own_approver()
        small = "acp/copilot/rig/rig-b"
        done = self.finish(["hermes", "--small-model", small], ["chat", "-Q", "-q", self.risky])
        self.assertEqual(self.models_through(done)[:3], ["acp/copilot", small, "acp/copilot"])
        self.assertEqual(self.asked_models(), {"rig-a", "rig-b"})

    @main
    def test_plain_hermes_works_after_a_model_was_saved(self):
        file = self.set_hermes()
        before = yaml.safe_load(file.read_text())["model"]
        server, how = self.prepare(["hermes"], ["chat"])
        terminal = Terminal(self, server.argv, **how)
        terminal.wait_for("❯")
        terminal.enter("/model acp/copilot/rig/rig-b --global")
        terminal.wait_for("Saved to")
        self.assertIn("acp/copilot/rig/rig-b", file.read_text())
        terminal.enter("/exit")
        self.assertEqual(terminal.process.wait(120), 0)
        self.assertEqual(yaml.safe_load(file.read_text())["model"], before)
        plain = ["hermes", "chat", "-Q", "-q", say("on-its-own")]
        output = subprocess.check_output(plain, input="", timeout=240, **how)
        self.assertIn("on-its-own", output)

    def start_of_claude(self, mode, *words):
        """Claude Code's own report of how it has started."""
        settings = {"permissions": {"defaultMode": mode}}
        (self.home / ".claude/settings.json").write_text(json.dumps(settings))
        words = [*words, "--verbose", "--output-format", "stream-json", "-p", "hi"]
        events = map(json.loads, self.finish(["claude"], words).stdout.splitlines())
        return next(event for event in events if event.get("subtype") == "init")

    @main
    def test_claude_has_neither_auto_mode_nor_web_search(self):
        start = self.start_of_claude("auto")
        self.assertEqual(start["permissionMode"], "default")
        self.assertEqual({"Bash", "WebSearch"} & set(start["tools"]), {"Bash"})

    def test_claude_has_neither_beside_the_users_own_settings_flag(self):
        start = self.start_of_claude("auto", "--settings", '{"cleanupPeriodDays": 9}')
        self.assertEqual((start["permissionMode"], "WebSearch" in start["tools"]), ("default", 0))

    def test_claude_keeps_a_stricter_mode(self):
        self.assertEqual(self.start_of_claude("plan")["permissionMode"], "plan")

    def test_claudes_haiku_slot_is_the_small_model(self):
        small = "acp/copilot/rig/rig-b"
        task = call("Agent", description="Ask", prompt="hi", model="haiku", run_in_background=False)
        done = self.finish(["claude", "--small-model", small], [*clients.CLAUDE_FLAGS, task])
        self.assertEqual(self.models_through(done), ["acp/copilot", small, "acp/copilot"])

    @main
    def test_an_unknown_name_goes_to_the_chosen_model(self):
        command = ["claude", "--model", "acp/copilot/rig/rig-b"]
        words = ["--model", "claude-sonnet-4-5", "-p", say("all-done")]
        done = self.finish(command, words, config={"agents": {"copilot": {}}})
        self.assertIn("hab: checking copilot once", done.stderr)
        self.assertIn("all-done", done.stdout)
        self.assertEqual(self.asked_models(), {"rig-b"})


class Quota(BaseHTTPRequestHandler):
    """The scripted model, for as many requests as its server has `left`. Then it answers 429."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, kind = 429, "application/json"
        error = {"type": "rate_limit_error", "message": "The quota is spent."}
        answer = json.dumps({"type": "error", "error": error}).encode()
        if self.server.left:
            self.server.left -= "count_tokens" not in self.path
            with urllib.request.urlopen(rig.MODEL_URL + self.path, body) as reply:
                status, kind, answer = reply.status, reply.headers["Content-Type"], reply.read()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


class Serving(Check):
    def test_quota_runs_out_in_a_tool_loop(self):
        quota = self.enterContext(ThreadingHTTPServer(("127.0.0.1", 0), Quota))
        quota.left = 2
        threading.Thread(target=quota.serve_forever, daemon=True).start()
        self.addCleanup(quota.shutdown)
        claude = {"env": {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{quota.server_port}"}}
        config = {"agents": {"claude": claude, "copilot": {}}}
        config["models"] = {"best": ["acp/claude", "acp/copilot"]}
        with serve("claude", config=config) as server:
            server.model = "best"
            rounds, text = tool_loop(server, clients.steps(*(call("lookup", k=k) for k in "abcd")))
            self.assertEqual(rounds, [[["lookup", {"k": k}]] for k in "abcd"])
            self.assertEqual(text, "RESULT A | B | C | D")
            self.assertEqual(server.chat("hi").json["model"], "acp/copilot")
            status = server.request("GET", "/v1/status").json
        answered = [request["model"] for request in reversed(status["recent"])]
        self.assertEqual(answered, ["acp/claude"] * 2 + ["acp/copilot"] * 4)
        self.assertEqual([status["agents"][n]["prompts"] for n in ("claude", "copilot")], [1, 2])
        self.assertRegex(status["agents"]["claude"]["last_error"], "(?i)quota|limit")

    @clients.needs_chromium
    def test_status_page_keeps_a_hostile_name_as_text(self):
        watcher, model = Pages(""), rig.ModelLog()
        self.addCleanup(watcher.close)
        name = f'</b><img src="{watcher.url}/x"><script>document.write(6*7)</script>{{agents}}'
        with serve("copilot") as server:
            self.assertEqual(server.chat("hi").text, "ok")
            self.assertEqual(server.chat("hi", model=name).status, 404)
            argv = clients.browse(self, server.url, "--dump-dom")
            page = subprocess.run(argv, capture_output=True, text=True, timeout=120).stdout
        self.assertIn(f">{html.escape(name, quote=False)}</b>", page)
        self.assertEqual(re.findall("<img|<script", page), ["<script"])  # That one is hab's own.
        (size,) = (request["size"] for request in model.requests())
        self.assertRegex(page, rf"(?s)acp/copilot</b> <[^>]*>ready<.*{size:,} tokens in")
        self.assertEqual(watcher.hits, [])

    def test_with_only_a_services_environment(self):
        # A unit is given HOME and a PATH, which must hold node as well as npm's commands.
        for name in ("opencode", "qwen"):
            folders = [os.path.dirname(shutil.which(program)) for program in (name, "node")]
            env = [f"HOME={Path.home()}", "PATH=" + ":".join([*folders, "/usr/bin", "/bin"])]
            command = [shutil.which("env"), "-i", *env, sys.executable, rig.HERE.parent / "hab.py"]
            config = {"agents": {name: {"env": rig.AGENTS[name]["env"]}}}
            with self.subTest(name), serve(name, config=config, command=command) as server:
                self.assertEqual(tool_loop(server, call("lookup", k="a"))[1], "RESULT A")

    @only_in_all
    def test_only_one_agent_stays_running(self):
        def live():
            agents = server.request("GET", "/v1/status").json["agents"]
            states = {name: facts["state"] for name, facts in agents.items()}
            return {n: state for n, state in states.items() if state in ("starting", "ready")}

        with serve("copilot", config={"agents": {}}) as server:
            eventually(lambda: live() == {"copilot": "ready"})
            at_rest = processes()
            folders = set(re.findall(rf"{rig.ROOT}/(\w+)/", "\n".join(at_rest.values())))
            self.assertEqual(folders & set(rig.AGENTS), {"copilot"})
            server.request("GET", "/v1/models")
            deadline = time.monotonic() + 280  # A dozen agents start at once, which is slow.
            while len(live()) > 1 and time.monotonic() < deadline:
                time.sleep(0.2)
            self.assertEqual(live(), {"copilot": "ready"})
            eventually(lambda: processes().keys() <= at_rest.keys())
            ids = {model["id"] for model in server.request("GET", "/v1/models").json["data"]}
            self.assertLessEqual({"acp/opencode/rig/rig-b", *(f"acp/{name}" for name in SIX)}, ids)


class AllAgents(Check):
    def test_found_on_path_and_codebuddy_asks_for_its_login(self):
        with RiggedHab() as server:
            server.timeout = 120
            for name in (*NINE, "codebuddy"):
                self.assertIn(f"acp/{name}", server.banner)
            answer = server.chat("hi", model="acp/codebuddy")
            self.assertEqual(answer.status, 401)
            self.assertIn("codebuddy, then /login", answer.error["message"])
            listed = [model["id"] for model in server.request("GET", "/v1/models").json["data"]]
            self.assertIn("acp/codebuddy", listed)
        running = subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout
        self.assertNotIn("node_modules", running)

    @unittest.skipUnless(INSTALLED, "HAB_INSTALLED lists no installed commands")
    def test_installed(self):
        for command in INSTALLED:
            with serve("copilot", command=[command], env={"PYTHONPATH": ""}) as server:
                self.assertEqual(server.chat(say("hello")).text, "hello")

    def test_doctor_sees_that_claude_is_logged_out(self):
        command = [sys.executable, rig.HERE.parent / "hab.py", "doctor", "claude"]
        env = {key: value for key, value in os.environ.items() if "ANTHROPIC" not in key}
        report = subprocess.run(command, capture_output=True, text=True, env=env)
        self.assertIn("FAIL  claude is not logged in. Run: claude-agent-acp", report.stdout)

    @only_in_all
    def test_doctor_sends_no_prompt(self):
        model = rig.ModelLog()
        command = [sys.executable, rig.HERE.parent / "hab.py", "doctor", "--client", "hermes"]
        report = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(report.stdout.count("tools reach it by MCP"), len(NINE), report.stdout)
        self.assertEqual(report.stdout.count("check: passed"), len(NINE), report.stdout)
        self.assertRegex(report.stdout, "FAIL  codebuddy is not logged in. Run: codebuddy")
        self.assertIn("default: acp/copilot", report.stdout)
        self.assertEqual((report.returncode, model.requests()), (1, []))

    @unittest.skipUnless(SLOW, "needs --slow")
    def test_a_tool_that_takes_ten_minutes(self):
        with serve(*SIX, flags=["-v"]) as server:

            def converse(name, seconds):
                messages = [user(call("lookup", k=f"{name}{seconds}"))]
                how = {"model": name, "tools": TOOLS}
                messages += results(server.chat(messages, **how).message)
                time.sleep(seconds / 2)
                self.assertEqual(server.chat("a side request", model=name).text, "ok")
                time.sleep(seconds / 2)
                return server.chat(messages, **how).text or "(replayed)"

            cases, model = [*((name, 620) for name in SIX), ("qwen", 580)], rig.ModelLog()
            with ThreadPoolExecutor(len(cases)) as pool:
                for (name, seconds), text in zip(cases, pool.map(converse, *zip(*cases))):
                    result = f"{name}{seconds}".upper()
                    self.assertIn(result, model.text())
                    gives_up = name in ("qwen", "gemini") and seconds > 600
                    self.assertIn("(replayed)" if gives_up else result, text)
