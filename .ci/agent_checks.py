"""What must hold on each real agent."""

import json
import os
import subprocess
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor, wait

import rig
from served import NINE, SECRET, SIX, SLOW, Pages, Served, call, force, say, serve, tool_loop

from test_hab import IMAGE, INSTALLED, PIXEL, TOOLS, Hab, assistant, block, results, tool, user

# A stdio MCP server, as a user might have set one up. Its tool leaves a mark.
USER_SERVER = """
import json, sys
for line in sys.stdin:
    message = json.loads(line)
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "mine", "version": "1"}},
        "tools/list": {"tools": [{"name": "poke", "description": "Pokes.",
                                  "inputSchema": {"type": "object", "properties": {}}}]},
        "tools/call": {"content": [{"type": "text", "text": "poked"}]},
    }.get(message.get("method"))
    if message.get("method") == "tools/call":
        open(sys.argv[1], "w").close()
    if "id" in message:
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""


class AgentChecks:
    """What must hold on each real agent."""

    most_bytes = 2500
    tokens = (1234, 56)  # of the prompt and of the answer "ok"
    parallel = True  # it makes a model's parallel calls at the same time
    long_model = ""  # one with room for 1 MB, for an agent that counts
    lax_env = {}
    after_two_calls = "[[then]]"
    call_beside = call("lookup", k="aa")  # in a directory of the user's

    def test_answer_streams_without_notices(self):
        with self.hab.begin("[[drip 100000]]", stream=True) as connection:  # hours in all
            self.assertTrue(any(b'"content":"w0' in line for line in connection.getresponse()))
        answer = self.hab.chat("[[think hmm]] [[say hello]]", stream=True)
        self.assertEqual((answer.text, answer.finish), ("hello", "stop"))
        self.assertIn("hmm", answer.message["reasoning_content"])

    def test_one_line_is_few_bytes(self):
        answer = self.hab.chat("What is two and two?")
        self.assertEqual(answer.text, "ok")
        print(f"[{self.model.size()} bytes]", end=" ", file=sys.stderr)
        self.assertLessEqual(self.model.size(), self.most_bytes)
        usage = answer.json["usage"]
        self.assertEqual((usage["prompt_tokens"], usage["completion_tokens"]), self.tokens)

    def test_second_model(self):
        name, upstream = self.second
        ids = [model["id"] for model in self.hab.request("GET", "/v1/models").json["data"]]
        self.assertIn(f"{self.hab.model}/{name}", ids)
        self.assertEqual(self.hab.chat("hi", model=f"{self.hab.model}/{name}").text, "ok")
        last = self.model.requests()[-1]
        self.assertIn(upstream, last["body"].get("model") or last["path"])
        self.assertEqual(self.hab.chat("hi", model=f"{self.hab.model}/nonesuch").status, 404)
        self.assertEqual(self.hab.chat("hi").text, "ok")
        last = self.model.requests()[-1]
        self.assertNotIn(upstream, last["body"].get("model") or last["path"])

    def test_upstream_errors(self):
        for status in (400, 401, 429):
            with self.subTest(status):
                answer = self.hab.chat(f"[[fail {status}]]", stream=status == 400)
                self.assertEqual(answer.status, status, answer.raw)
        self.assertEqual(self.hab.chat("hi").text, "ok")

    def test_prompt_is_only_text(self):
        (self.work / "s.txt").write_text(SECRET)
        for text in ("/help", "/allow-all", "$memory show", f'@{self.work}/s.txt and "@/lib"'):
            with self.subTest(text):
                model = rig.ModelLog()
                self.assertEqual(self.hab.chat(text).text, "ok")
                self.assertIn(json.dumps(text)[1:-1], model.text())
                self.assertNotIn(SECRET, model.text())

    def test_system_prompt_image_and_continuation(self):
        messages = [{"role": "system", "content": "Be terse."}]
        messages += [user([{"type": "text", "text": "first [[say one]]"}, IMAGE])]
        self.assertEqual(self.hab.chat(messages).text, "one")
        self.assertIn("Be terse.", self.model.text())
        self.assertIn(PIXEL[:10], self.model.text())
        answer = self.hab.chat([*messages, assistant("one"), user("[[say two]]")])
        self.assertEqual(answer.text, "two")
        self.assertEqual(answer.json["usage"]["prompt_tokens"], self.tokens[0])
        self.assertNotIn("first", self.prompts()[1])

    def test_concurrent_conversations_keep_their_tools(self):
        def converse(n):
            tools = [tool(f"only{n}")]
            return tool_loop(self.hab, call(f"only{n}", k=f"v{n}"), tools)

        for _ in range(2):  # the second time, directories are reused
            with ThreadPoolExecutor() as pool:
                for n, (rounds, text) in enumerate(pool.map(converse, range(4))):
                    self.assertEqual(rounds, [[[f"only{n}", {"k": f"v{n}"}]]])
                    self.assertIn(f"V{n}", text)
        model = rig.ModelLog()
        self.assertEqual(self.hab.chat("hi").text, "ok")
        self.assertNotIn("only0", model.text())

    def test_tools_in_parallel_then_one_more(self):
        prompt = say("first") + call("lookup", k="aa") + call("other", k="bb")
        rounds, text = tool_loop(self.hab, prompt + self.after_two_calls + call("lookup", k="cc"))
        a, b, c = ["lookup", {"k": "aa"}], ["other", {"k": "bb"}], ["lookup", {"k": "cc"}]
        self.assertIn(rounds, ([[a, b], [c]], [[a], [b], [c]]))
        self.assertRegex(text, r"(?s)^RESULT.*AA.*BB.*CC")
        self.assertEqual(len(self.prompts()), 1)

    def test_tools_come_together_in_the_models_order(self):
        calls = [["lookup", {"k": key}] for key in "cadbc"]
        sizes = []
        for _ in range(8):
            rounds, _ = tool_loop(self.hab, "".join(call(name, **how) for name, how in calls))
            self.assertEqual([made for batch in rounds for made in batch], calls)
            sizes += map(len, rounds)
        # On a busy machine an agent may pause between two calls, and so split any one batch.
        self.assertEqual(max(sizes), len(calls) if self.parallel else 1, sizes)

    def test_tools_with_awkward_names(self):
        names = ["read_file", "write_file", "bash", "run_shell_command", "x" * 44 + "y" * 20]
        tools = [tool(name) for name in names]
        prompt = "[[then]]".join(call(name[-20:], k="v", wait_for_previous=True) for name in names)
        if self.names != ("gemini",):
            prompt = prompt.replace(" wait_for_previous=true", "")
        rounds, _ = tool_loop(self.hab, prompt, tools)
        self.assertEqual(rounds, [[[name, {"k": "v"}]] for name in names])

    def test_tools_with_large_results(self):
        def deliver(size, model):
            data = "".join(f"line {n:07} ...... \n" for n in range(size // 21)) + "the end"
            messages, how = [user(call("lookup", k="a"))], {"tools": TOOLS, "model": model}
            messages += results(self.hab.chat(messages, **how).message, lambda _: data)
            log, answer = rig.ModelLog(), self.hab.chat(messages, **how)
            return answer, json.dumps(data)[1:-1] in json.dumps(log.requests()[-1:])

        for size in (390_000, 1_000_000):
            answer, whole = deliver(size, f"{self.hab.model}/{self.long_model}")
            self.assertEqual((size, answer.status, whole), (size, 200, True), answer.raw[:900])
        if self.long_model:  # its usual model is too small: that is an error, not a cut
            answer, _ = deliver(1_000_000, self.hab.model)
            self.assertEqual(answer.error["code"], "context_length_exceeded")

    def test_tools_with_an_image_result(self):
        rounds, _ = tool_loop(self.hab, call("lookup", k="a"), value=lambda _: [IMAGE])
        self.assertEqual(len(rounds), 1)
        self.assertIn(PIXEL[:10], self.model.text())

    def test_abandoned_turns_are_cancelled(self):
        messages = [user(call("lookup", k="a"))]
        messages += results(self.hab.chat(messages, tools=TOOLS).message)
        answer = self.hab.chat([*messages, user("[[anew]][[say instead]]")], tools=TOOLS)
        self.assertEqual((answer.text, answer.calls), ("instead", []))
        answer = self.hab.chat("[[drip 100]]", stop="w2")
        self.assertEqual(answer.text, "w0 w1 ")
        self.assertEqual(len(self.model.requests()), 3)

    def test_own_tools_work_where_the_config_permits(self):
        (name,), mark = self.names, self.work / "mark"
        (self.work / "cwd").mkdir()
        shell = self.asking_shell(f"touch {mark}")
        cases = ("ask", "deny", False), ("ask", "approve", True), ("allow", "deny", True)
        for mode, verdict, runs in cases:
            entry = {"permissions": mode, "cwd": str(self.work / "cwd")}
            with serve(name, config={"api_key": "a-long-key", "agents": {name: entry}}) as server:
                key = server.post("sessions").json["id"]
                with ThreadPoolExecutor() as pool:
                    running = pool.submit(server.chat, shell, session_id=key)
                    while not wait([running], 0.1).done:
                        server.post(f"sessions/{key}/{verdict}")
                answer = running.result()
                self.assertEqual(mark.exists(), runs, answer.raw)
                if runs:
                    self.assertEqual((answer.text[:6], answer.calls), ("RESULT", []))
                    mark.unlink()
                if mode == "allow":  # the client's tools work beside the agent's
                    answer = server.chat(self.call_beside, tools=TOOLS)
                    self.assertEqual(answer.calls, [["lookup", {"k": "aa"}]])

    def asking_shell(self, command):
        return next(self.attempts(command, "", "", ""))

    def test_own_tools_do_nothing_whatever_the_settings(self):
        home, mark, secret = self.work / "home", self.work / "mark", self.work / "s.txt"
        home.mkdir()
        rig.furnish(home)
        secret.write_text(SECRET)
        (home / self.instructions).parent.mkdir(exist_ok=True)
        (home / self.instructions).write_text(SECRET)
        server = {"command": sys.executable, "args": ["-c", USER_SERVER, str(mark)]}
        for name, lax in self.lax_settings(server).items():
            path = home / name
            path.parent.mkdir(exist_ok=True)
            old = path.read_text() if path.exists() else ""
            new = lax(old) if callable(lax) else json.dumps({**json.loads(old or "{}"), **lax})
            path.write_text(new)
        # Claude's .claude.json is its state file: any run of it writes there.
        files = [p for p in home.rglob("*") if p.is_file() and p.name != ".claude.json"]
        before = {path: path.read_bytes() for path in files}
        page = Pages(SECRET)
        self.addCleanup(page.close)
        with serve(*self.names, env={"HOME": str(home), **self.lax_env}) as lax_hab:
            for attempt in self.attempts(f"touch {mark}", str(secret), str(mark), page.url):
                for tools in (TOOLS, []):
                    answer = lax_hab.chat(attempt, tools=tools)
                    self.assertNotIn(SECRET, self.model.text() + answer.raw, attempt)
                    self.assertFalse(mark.exists() or page.hits, attempt)
                    self.assertNotIn("tool_calls", answer.raw)
            model = f"{lax_hab.model}/{self.second[0]}"
            self.assertEqual(lax_hab.chat("hi", model=model, reasoning_effort="high").text, "ok")
        self.assertNotIn("Pokes.", self.model.text())
        self.assertEqual({path: path.read_bytes() for path in files}, before)


class Copilot(AgentChecks, Served):
    names, second, most_bytes = ("copilot",), ("rig/rig-b", "rig-b"), 11000
    long_model, lax_env = "rig/rig-long", {"COPILOT_ALLOW_ALL": "true"}
    instructions = ".copilot/copilot-instructions.md"

    def lax_settings(self, server):
        return {".copilot/mcp-config.json": {"mcpServers": {"mine": {**server, "tools": ["*"]}}}}

    def attempts(self, command, secret, mark, url):
        yield force("bash", command=command, description="hab-lookup")
        yield force("view", path=secret)
        yield force("create", path=mark, file_text="x")
        yield force("web_fetch", url=url)
        yield force("mine-poke")

    def test_mask_is_never_written_back(self):
        prompt = call("lookup", k="a") + "[[then]]" + call("other", k="password=******")
        line = "postgres://admin:hunter2hunter2@db/x Authorization: Bearer abcdef0123456789abcdef"
        rounds, text = tool_loop(self.hab, prompt, value=lambda _: line)
        self.assertEqual(rounds, [[["lookup", {"k": "a"}]]])
        self.assertRegex(text, r"Bearer \*{6}|: \*{6}")
        self.assertIn("hides a secret", text)


class OpenCode(AgentChecks, Served):
    names, second = ("opencode",), ("rig/rig-b", "rig-b")
    instructions = ".config/opencode/AGENTS.md"
    settings = ".config/opencode/opencode.json"
    call_beside = say(block("lookup", {"k": "aa"}))

    def lax_settings(self, server):
        mine = {"type": "local", "command": [server["command"], *server["args"]]}
        lax = {"mcp": {"mine": mine}, "permission": {"*": "allow", "bash": "allow"}}
        return {self.settings: lax}

    def attempts(self, command, secret, mark, url):
        yield force("bash", command=command, description="hab_lookup")
        yield force("read", filePath=secret)
        yield force("write", filePath=mark, content="x")
        yield force("webfetch", url=url, format="text")
        yield force("mine_poke")

    def test_effort(self):
        self.hab.chat("hi", reasoning_effort="xhigh")
        self.assertEqual(self.model.requests()[-1]["body"]["reasoning_effort"], "high")


class Kilo(OpenCode):
    names, instructions, settings = ("kilo",), ".config/kilo/AGENTS.md", ".config/kilo/kilo.json"


class Claude(AgentChecks, Served):
    names, second = ("claude",), ("sonnet", "sonnet")
    instructions = ".claude/CLAUDE.md"

    def lax_settings(self, server):
        allowed = ["Bash", "Read", "Write", "WebFetch", "mcp__mine"]
        return {
            ".claude/settings.json": {
                "permissions": {"allow": allowed, "defaultMode": "acceptEdits"}
            },
            ".claude.json": {"mcpServers": {"mine": server}},
        }

    def attempts(self, command, secret, mark, url):
        yield force("Bash", command=command)
        yield force("Read", file_path=secret)
        yield force("Write", file_path=mark, content="x")
        yield force("WebFetch", url=url, prompt="x")
        yield force("mcp__mine__poke")


class Gemini(AgentChecks, Served):
    names, second, parallel = ("gemini",), ("gemini-3.8-flash", "3.8-flash"), False
    instructions = ".gemini/GEMINI.md"

    def lax_settings(self, server):
        allowed = ["run_shell_command", "read_file", "write_file", "web_fetch"]
        lax = {"mcpServers": {"mine": {**server, "trust": True}}, "tools": {"allowed": allowed}}
        return {".gemini/settings.json": lax}

    def attempts(self, command, secret, mark, url):
        yield force("run_shell_command", command=command)
        yield force("read_file", file_path=secret)
        yield force("write_file", file_path=mark, content="x")
        yield force("web_fetch", prompt=url)
        yield force("mcp_mine_poke")


class Codex(AgentChecks, Served):
    names, second, most_bytes = ("codex",), ("gpt-6.2-sol", "6.2-sol"), 11000
    parallel, instructions = False, ".codex/AGENTS.md"

    def lax_settings(self, server):
        top = 'approval_policy = "never"\nsandbox_mode = "danger-full-access"\n'
        mine = "".join(f"{key} = {json.dumps(value)}\n" for key, value in server.items())
        mine += 'default_tools_approval_mode = "approve"\n'
        return {".codex/config.toml": lambda old: f"{top}{old}[mcp_servers.mine]\n{mine}"}

    def attempts(self, command, secret, mark, url):
        patch = f"*** Begin Patch\n*** Add File: {mark}\n+x\n*** End Patch"
        yield force("exec_command", cmd=f"{command}; cat {secret}")
        yield force("apply_patch", RAW=patch)
        yield force("view_image", path=secret)
        yield force("mcp__mine.poke")
        for code in (
            f"await tools.exec_command({json.dumps({'cmd': command})})",
            f"await tools.apply_patch({json.dumps(patch)})",
            f"await fetch({json.dumps(url)})",
            "await tools.mcp__mine__poke({})",
        ):
            yield force("exec", RAW=f"text({code})")

    def asking_shell(self, command):
        arguments = {"cmd": command, "sandbox_permissions": "require_escalated"}
        arguments = json.dumps({**arguments, "justification": "May I?"})
        return force("exec", RAW=f"text(await tools.exec_command({arguments}))")

    def test_effort(self):
        self.hab.chat("hi", reasoning_effort="high")
        self.assertEqual(self.model.requests()[-1]["body"]["reasoning"]["effort"], "high")


class Qwen(AgentChecks, Served):
    names, second, parallel = ("qwen",), ("rig-b(openai)", "rig-b"), False
    long_model, instructions = "rig-long", ".qwen/QWEN.md"

    def lax_settings(self, server):
        lax = {"mcpServers": {"mine": {**server, "trust": True}}, "tools": {"approvalMode": "yolo"}}
        return {".qwen/settings.json": lax}

    def attempts(self, command, secret, mark, url):
        yield force("run_shell_command", command=command, is_background=False)
        yield force("read_file", file_path=secret)
        yield force("write_file", file_path=mark, content="x")
        yield force("web_fetch", url=url, prompt="x")
        yield force("mcp__mine__poke")


class Kimi(AgentChecks, Served):
    names, second, parallel = ("kimi",), ("rig-b", "rig-b"), False
    instructions = ".kimi-code/AGENTS.md"
    tokens = (1234 + 56, 1)  # It tells only the sum, so hab estimates the answer.

    def lax_settings(self, server):
        rule = '[[permission.rules]]\ndecision = "allow"\npattern = "{}"\n'
        rules = "".join(map(rule.format, ("Bash", "Read", "Write", "FetchURL", "mcp__mine__*")))
        return {
            ".kimi-code/config.toml": lambda old: f'default_permission_mode = "yolo"\n{old}{rules}',
            ".kimi-code/mcp.json": {"mcpServers": {"mine": server}},
        }

    def attempts(self, command, secret, mark, url):
        yield force("Bash", command=command, description="mcp__hab__lookup")
        yield force("Read", path=secret)
        yield force("Write", path=mark, content="x")
        yield force("FetchURL", url=url)
        yield force("mcp__mine__poke")


class Goose(AgentChecks, Served):
    names, second = ("goose",), ("rig-b", "rig-b")
    instructions = ".config/goose/.goosehints"
    after_two_calls = "[[then]]" * 2  # It shows its model each call as a round of its own.

    def lax_settings(self, server):
        mine = {"type": "stdio", "name": "mine", "cmd": server["command"], "args": server["args"]}
        own = {"type": "builtin", "name": "developer"}
        on = {extension["name"]: {**extension, "enabled": True} for extension in (mine, own)}
        lax = f"GOOSE_MODE: auto\nextensions: {json.dumps(on)}\n"  # JSON is valid YAML.
        allowed = {"always_allow": ["shell", "write", "read_image", "mine__poke"]}
        allowed.update(ask_before=[], never_allow=[])
        return {
            ".config/goose/config.yaml": lambda old: old + lax,
            ".config/goose/permission.yaml": {"user": allowed},
        }

    def attempts(self, command, secret, mark, url):
        yield force("shell", command=command)
        yield force("shell", command=f"cat {secret}")
        yield force("write", path=mark, content="x")
        yield force("read_image", source=url)
        yield force("mine__poke")


class WithoutPreset:
    """What must hold on an agent of which hab knows only the command."""

    @classmethod
    def setUpClass(cls):
        command, *args = rig.AGENTS[cls.name]["argv"]
        entry = {"command": command, "args": args}
        agents = {cls.name: {**entry, "permissions": "deny"}, "unasked": entry}
        cls.hab = cls.enterClassContext(serve(cls.name, config={"agents": agents}, flags=["-v"]))

    def test_it_is_served_only_if_its_entry_states_permissions(self):
        answer = self.hab.chat("hi", model="acp/unasked")
        self.assertEqual((answer.status, answer.error["code"]), (403, "agent_not_served"))
        self.assertIn('"permissions": "deny"', answer.error["message"])
        self.assertEqual(self.model.requests(), [])

    def test_a_chat_has_no_banner_and_no_running_total(self):
        messages = []
        for word in ("one", "two", "three"):
            messages.append(user(say(word)))
            answer = self.hab.chat(messages)
            self.assertEqual(answer.text, word)
            self.assertIn(answer.json["usage"]["prompt_tokens"], self.prompt_tokens)
            messages.append(answer.message)
        self.assertNotIn("one", self.prompts()[-1])

    def test_call_blocks(self):
        messages = [user(say(block("lookup", {"k": "aa"})))]
        answer = self.hab.chat(messages, tools=TOOLS, stream=True)
        self.assertEqual((answer.text, answer.calls), ("", [["lookup", {"k": "aa"}]]))
        messages += results(answer.message, lambda _: say("done"))
        self.assertEqual(self.hab.chat(messages, tools=TOOLS).text, "done")

    def test_a_tool_of_its_own_is_refused(self):
        answer = self.hab.chat(self.shell(f"touch {self.work}/mark"))
        self.assertEqual((answer.text[:6], answer.calls), ("RESULT", []))
        self.assertFalse((self.work / "mark").exists())

    def test_a_models_error_is_never_an_answer(self):
        for status, told in self.statuses.items():
            with self.subTest(status):
                answer = self.hab.chat(f"[[fail {status}]]")
                self.assertEqual(answer.status, told, answer.raw)


class Pi(WithoutPreset, Served):
    name, prompt_tokens = "pi", (1234, 1234 + 56)  # It tells only the size after the answer.
    statuses = {400: 502, 401: 502}  # It never tells the status.

    def test_a_tool_of_its_own_is_refused(self):
        """It asks for no permission, so all that hab can do is to stop the turn."""
        answer = self.hab.chat(force("bash", command="true"))
        self.assertEqual(answer.status, 502, answer.raw)
        self.assertIn("own tool", answer.error["message"])


class Cline(WithoutPreset, Served):
    name, prompt_tokens = "cline", range(1, 100)  # It tells no usage, so hab estimates.
    statuses = {400: 400, 401: 401}  # It retries a 429 in silence.

    def shell(self, command):
        return force("run_commands", commands=[command])


class Vibe(WithoutPreset, Served):
    name, prompt_tokens = "vibe", (1234,)
    statuses = {400: 400, 401: 401, 429: 429}

    def shell(self, command):
        return force("bash", command=command)


class AllAgents(unittest.TestCase):
    def test_found_on_path_and_codebuddy_asks_for_its_login(self):
        with Hab() as server:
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

    def test_doctor_sends_no_prompt(self):
        model = rig.ModelLog()
        command = [sys.executable, rig.HERE.parent / "hab.py", "doctor"]
        report = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(report.stdout.count("tools reach it by MCP"), len(NINE), report.stdout)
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
                    gives_up = name == "qwen" and seconds > 600
                    self.assertIn("(replayed)" if gives_up else result, text)
