"""Answers, tools and permissions on each real agent."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import rig
from model_dialects import TOKENS_OUT
from served import SECRET, Pages, call, main, say, serve, tool_loop

from test_hab import IMAGE, PIXEL, TOOLS, assistant, results, tool, user

# A stdio MCP server, as a user might have set one up. The server's tool leaves a mark.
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


class BasicChecks:
    """A subclass gives `second`, `instructions`, `lax_settings` and `attempts`."""

    most_bytes = 2500
    parallel = True  # whether the agent makes a model's parallel calls at the same time
    long_model = ""  # a model with room for 1 MB, for an agent that counts
    lax_env = {}
    after_two_calls = "[[then]]"
    call_beside = call("lookup", k="aa")  # in a directory of the user's

    def usage_for(self, size):
        """The tokens in and out that hab reports when a prompt of that size is answered "ok"."""
        return size, TOKENS_OUT

    def last_usage(self):
        return self.usage_for(self.model.requests()[-1]["size"])

    @main
    def test_answer_streams_without_notices(self):
        with self.hab.begin("[[drip 100000]]", stream=True) as connection:  # hours in all
            self.assertTrue(any(b'"content":"w0' in line for line in connection.getresponse()))
        answer = self.hab.chat("[[think hmm]] [[say hello]]", stream=True)
        self.assertEqual((answer.text, answer.finish), ("hello", "stop"))
        self.assertIn("hmm", answer.message["reasoning_content"])

    @main
    def test_one_line_is_few_bytes(self):
        answer = self.hab.chat("What is two and two?")
        self.assertEqual(answer.text, "ok")
        print(f"[{self.model.size()} bytes]", end=" ", file=sys.stderr)
        self.assertLessEqual(self.model.size(), self.most_bytes)
        usage = answer.json["usage"]
        self.assertEqual((usage["prompt_tokens"], usage["completion_tokens"]), self.last_usage())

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

    @main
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

    @main
    def test_system_prompt_image_and_continuation(self):
        messages = [{"role": "system", "content": "Be terse."}]
        messages += [user([{"type": "text", "text": "first [[say one]]"}, IMAGE])]
        self.assertEqual(self.hab.chat(messages).text, "one")
        self.assertIn("Be terse.", self.model.text())
        self.assertIn(PIXEL[:10], self.model.text())
        answer = self.hab.chat([*messages, assistant("one"), user("[[say two]]")])
        self.assertEqual(answer.text, "two")
        self.assertEqual(answer.json["usage"]["prompt_tokens"], self.last_usage()[0])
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

    @main
    def test_tools_in_parallel_then_one_more(self):
        prompt = say("first") + call("lookup", k="aa") + call("other", k="bb")
        rounds, text = tool_loop(self.hab, prompt + self.after_two_calls + call("lookup", k="cc"))
        a, b, c = ["lookup", {"k": "aa"}], ["other", {"k": "bb"}], ["lookup", {"k": "cc"}]
        self.assertIn(rounds, ([[a, b], [c]], [[a], [b], [c]]))
        # An agent may store parallel results in the order of their arrival; their ids tie them.
        self.assertRegex(text, r"(?s)^RESULT.*(AA.*BB|BB.*AA).*CC")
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
        if self.name != "gemini":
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
        if self.long_model:  # Its usual model is too small: the agent or the vendor must say so.
            answer, whole = deliver(1_000_000, self.hab.model)
            outcome = answer.error["code"] if answer.error else whole
            self.assertIn(outcome, ("context_length_exceeded", True))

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
        name, mark = self.name, self.work / "mark"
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

    @main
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
        with serve(self.name, env={"HOME": str(home), **self.lax_env}) as lax_hab:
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
