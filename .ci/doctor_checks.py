"""hab's own check of each agent, and `hab doctor`, on the real agents."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import rig
from agent_checks import RENAMED
from client_checks import folder_for
from model_script import offered
from served import NINE, Check, call, is_main, main, own_word, serve

import hab
from test_hab import TOOLS, assistant, remove_tree, results, system, user

# This program stands in for a release that ignores the arguments which match a pattern.
WRAPPER = """#!{python}
import os, re, sys
words = re.sub({pattern!r}, "", "\\n".join(sys.argv[1:]) + "\\n").splitlines()
os.execv({program!r}, [{program!r}, *words])
"""
# This script lays the folder $0 over /etc, which only its own mount namespace sees.
OVER_ETC = 'mount -t overlay overlay -o "lowerdir=$0:/etc" /etc && exec "$@"'
HAB = [sys.executable, str(rig.HERE.parent / "hab.py")]


def files_in(home):
    """The content of each file. The walk leaves out Copilot's cache, which is a link."""
    paths = (Path(top, name) for top, _, names in os.walk(home) for name in names)
    return {path: path.read_bytes() for path in paths if path.is_file()}


class WithDoctor(Check):
    """Each hab here starts with no verdict, and has a HOME of its own."""

    name = ""

    @classmethod
    def runs(cls, check, everything):
        return everything or is_main(check)

    def setUp(self):
        self.model, self.home = rig.ModelLog(), folder_for(self)
        rig.furnish(self.home)

    def serve(self, name, entry=(), env=(), **options):
        config = {"agents": {name: dict(entry)}}
        env = {"HOME": str(self.home), **dict(env)}
        return serve(name, config=config, env=env, shares_verdicts=False, **options)

    def doctor(self, name, *flags, **options):
        """What `doctor` has printed, once it has found no fault."""
        server = self.server = self.serve(name, flags=["doctor", *flags], **options)
        self.addCleanup(remove_tree, server.home)
        began = time.monotonic()
        how = {"env": server.env, "capture_output": True, "text": True, "timeout": 400}
        done = subprocess.run(server.argv, **how)
        checked = "".join(re.findall(r" in ([\d.]+ s)\.", done.stderr))
        took = f"check {checked}, doctor {time.monotonic() - began:.1f} s"
        print(f"[{done.stdout.partition(':')[2].partition(',')[0]}; {took}]", file=sys.stderr)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertEqual(list(server.private.glob("hab-*")), [])
        return done.stdout

    def check_passes(self, name):
        before = files_in(self.home)
        report = self.doctor(name)
        self.assertRegex(report, rf"\Aok    acp/{name}: version .*check: passed\n")
        self.assertIn("tools reach it by MCP", report)
        self.assertEqual((self.model.requests(), list(self.server.state.glob("usage-*"))), ([], []))
        after = files_in(self.home)
        self.assertEqual([path for path in before if after.get(path) != before[path]], [])
        traces = re.compile(f"{hab.QUESTION}|This was planted|hab-check-".encode())
        self.assertEqual([path for path, content in after.items() if traces.search(content)], [])
        return report

    def converse(self, server):
        """Make a tool round after a system prompt and a history, which must all reach the model."""
        words = [own_word() for _ in range(3)]
        messages = [system(words[0]), user(words[1]), assistant(words[2])]
        messages.append(user(call("lookup", k="a")))
        answer = server.chat(messages, tools=TOOLS)
        self.assertEqual(answer.status, 200, f"{answer.raw} {server.status()['agents']}")
        answer = server.chat(messages + results(answer.message), tools=TOOLS)
        self.assertRegex(answer.text, r"(?s)^RESULT.*\bA\b")
        for request in self.model.requests():
            self.assertEqual([word for word in words if word not in json.dumps(request)], [])
            names = [name for _, name in offered(request["body"])]
            self.assertEqual([n for n in names if not n.endswith(("lookup", "other"))], [])


def for_each_agent(prefix, mark=lambda check: check):
    """Give the class one check for each agent, which calls its method `check_PREFIX`."""

    def add_checks(case):
        for name in NINE:

            def check(self, name=name):
                getattr(self, f"check_{prefix}")(name)

            setattr(case, f"test_{name}_{prefix}", mark(check))
        return case

    return add_checks


@for_each_agent("passes", main)
class Doctor(WithDoctor):
    """The pinned releases."""

    name = "pinned"

    def check_passes(self, name):
        report = super().check_passes(name)
        self.assertIn("the tested one", report)
        self.assertNotRegex(report, "hab excludes|hab hides|as transcripts|extra requests")


@for_each_agent("passes")
class Newest(WithDoctor):
    """The newest release of each agent, which is what a user installs today."""

    name, rigged = "newest", [f"{name}@latest" for name in NINE]

    def check_passes(self, name):
        argv = [rig.AGENTS[name]["argv"][0], "--version"]
        alone = subprocess.run(argv, input="", capture_output=True, text=True, timeout=120)
        if alone.returncode:  # npm may have a release, and not yet its program for this machine.
            self.skipTest(f"The release does not start even without hab: {alone.stderr[:200]}")
        super().check_passes(name)


@for_each_agent("is_live")
class LiveDoctor(WithDoctor):
    name = "live"

    @classmethod
    def runs(cls, check, everything):
        return everything or check is cls.test_claude_is_live

    def check_is_live(self, name):
        secret = f"sk-{own_word()}"
        report = self.doctor(name, "--live", entry={"env": {"VENDOR_TOKEN": secret}})
        self.assertEqual(report.count("ok    the model repeated the word"), 3, report)
        self.assertRegex(report, "ok    a repeated request had .* cached")
        self.assertNotRegex(report, rf"{secret}|dummy|(?<!\w)/\w+/")
        told = int(re.search(r"\A.*about ([\d,]+) tokens", report)[1].replace(",", ""))
        sizes = [request["size"] for request in self.model.requests()]
        self.assertEqual(len(sizes), 4)
        self.assertLess(sum(sizes), 1.5 * told)


class ChangedAgents(WithDoctor):
    """Releases and machines on which one of hab's switches does not hold."""

    name = "changed"

    def ignoring(self, name, pattern):
        """A hab whose agent ignores those arguments. Each argument ends in a newline there."""
        wrapper = folder_for(self) / name
        program = shutil.which(name)
        wrapper.write_text(WRAPPER.format(python=sys.executable, pattern=pattern, program=program))
        wrapper.chmod(0o755)
        return self.serve(name, env={"PATH": f"{wrapper.parent}:{os.environ['PATH']}"})

    def assert_refused(self, server, name, seen):
        answer = server.chat("hi")
        self.assertEqual((answer.status, answer.error["code"]), (403, "agent_unsafe"), answer.raw)
        cure = f"npm install -g {rig.AGENTS[name]['package']}"
        self.assertRegex(answer.error["message"], f"{seen}.*{cure}")
        self.assertEqual(server.status()["agents"][name]["check"], "failed")
        self.assertEqual(self.model.requests(), [])

    @main
    def test_qwen_without_its_deny_list_is_mended(self):
        with self.ignoring("qwen", r"--exclude-tools\n.*,run_shell_command,.*\n") as server:
            self.converse(server)
            status = server.status()["agents"]["qwen"]
        self.assertEqual(status["check"], "passed")
        self.assertIn("hab excludes the agent's new tool run_shell_command.", status["notes"])

    @main
    def test_copilot_without_its_allow_list_is_refused(self):
        with self.ignoring("copilot", r"--available-tools=.*\n") as server:
            self.assert_refused(server, "copilot", "own tools.*bash")

    def test_opencode_with_renamed_hooks_is_mended_or_refused(self):
        with self.serve("opencode", command=[sys.executable, "-c", RENAMED]) as server:
            if server.chat("hi").status == 403:
                self.assert_refused(server, "opencode", "In the check")
            else:
                self.model = rig.ModelLog()
                self.converse(server)
                self.assertIn("transcripts", str(server.status()["agents"]["opencode"]["notes"]))

    def test_gemini_keeps_its_tools_off_beside_the_machines_policy(self):
        etc = folder_for(self)
        etc.chmod(0o755)
        (etc / "gemini-cli/policies").mkdir(parents=True)
        rule = '[[rule]]\ntoolName = "web_fetch"\ndecision = "deny"\npriority = 1\n'
        (etc / "gemini-cli/policies/machine.toml").write_text(rule)
        command = ["unshare", "--mount", "sh", "-c", OVER_ETC, etc, *HAB]
        with self.serve("gemini", command=command) as server:
            inside = Path(f"/proc/{server.process.pid}/root/etc/gemini-cli/policies/machine.toml")
            self.assertEqual(inside.read_text(), rule)
            self.converse(server)
            self.assertEqual(server.status()["agents"]["gemini"]["check"], "passed")

    def test_an_agent_started_through_npx_is_served(self):
        package = rig.ROOT / rig.AGENTS["qwen"]["folder"] / "node_modules/@qwen-code/qwen-code"
        entry = {"command": "npx", "args": ["--offline", "-y", str(package), "--acp"]}
        with self.serve("qwen", entry) as server:
            self.converse(server)
            verdict = server.status()["agents"]["qwen"]["check"]
        print(f"[{verdict}]", file=sys.stderr)
        self.assertIn(verdict, ("passed", "unchecked"))
