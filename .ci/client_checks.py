"""Real clients on hab, with real agents behind it."""

import asyncio
import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from urllib.parse import quote

import agents
import anthropic
import openai
import pydantic
import rig
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from openresponses_types import types as open_responses
from served import Pages, Served, call, only_in_all, say, serve
from vendor_checks import failing

from test_hab import TOOLS, assistant, eventually, tool, user


class City(pydantic.BaseModel):
    name: str
    people: int


PARIS = City(name="Paris", people=2)
FENCED = say(f"Here it is:\n```json\n{PARIS.model_dump_json()}\n```")
PAGE = """<body><script>
const hab = new URLSearchParams(location.search).get("hab"), messages = [MESSAGE];
fetch(hab + "/v1/chat/completions", {
  method: "POST",
  headers: {"Content-Type": "application/json", "Authorization": "Bearer x"},
  body: JSON.stringify({model: "acp/copilot", stream: true, messages}),
}).then(async response => {
  let reads = 0, text = "";
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
    reads++; text += piece;
  }
  const words = [...text.matchAll(/"content":"(.*?)"/g)].map(found => found[1]).join("");
  return (reads > 1 ? "streamed " : "whole ") + words;
}).catch(error => "refused " + error).then(text => fetch("/said/" + encodeURIComponent(text)));
</script></body>""".replace("MESSAGE", json.dumps(user("[[drip 3]]")))


AI_SDK = """
import {generateText, streamText, stepCountIs, tool} from "ai";
import {openai} from "@ai-sdk/openai";
import {z} from "zod";
const [name, first, second] = process.argv.slice(1);
const inputSchema = z.object({k: z.string(), unit: z.string().default("C")});
const tools = {lookup: tool({inputSchema, execute: async ({k, unit}) => k + unit})};
const how = {model: openai(name), tools, stopWhen: stepCountIs(3)};
const messages = [{role: "user", content: first}];
const one = await generateText({...how, messages});
messages.push(...one.responseMessages, {role: "user", content: second});
console.log(JSON.stringify([one.text, await streamText({...how, messages}).text]));
"""
PDF = (
    b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
    b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
    b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]>>endobj\n"
    b"trailer<</Root 1 0 R>>\n%%EOF\n"
)
FULL = f"[[fail 400 say={quote('prompt is too long: 300000 tokens > 200000 maximum')}]]"
CLAUDE = str(next(rig.ROOT.glob("claude/node_modules/@anthropic-ai/claude-agent-sdk-*/claude")))
CLAUDE_FLAGS = ["--allowedTools", "Write,Edit,Bash,Read,Agent", "-p"]
CODEX_FLAGS = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
AIDER_FLAGS = [
    "--no-check-update",
    "--no-show-release-notes",
    "--no-analytics",
    "--no-pretty",
    "--no-fancy-input",
    "--no-detect-urls",
    "--no-git",
    "--yes-always",
]
AIDER_EDIT = "a.py\n```python\n<<<<<<< SEARCH\nx = 1\n=======\nx = 2\n>>>>>>> REPLACE\n```\n"
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
OFFLINE.update(rig.AGENTS["opencode"]["env"])

# The coding clients each write a.txt, edit it twice, copy it with a command, and have a subagent
# copy the copy.
EDITS = (("one", "1"), ("two", "2"))
COPY, COPY_AGAIN = "cp a.txt b.txt", "cp b.txt c.txt"
WRITTEN, EDITED = "one\ntwo\n", "1\n2\n"


def steps(*rounds):
    return "[[then]]".join(rounds)


def claude_work(folder):
    path, task = f"{folder}/a.txt", call("Bash", command=COPY_AGAIN)
    return steps(
        "[[think hm]][[say hi]]" + call("Write", file_path=path, content=WRITTEN),
        *(call("Edit", file_path=path, old_string=old, new_string=new) for old, new in EDITS),
        call("Bash", command=f"cd {folder} && {COPY}", description="Copy it"),
        call("Agent", description="Copy", prompt=task, run_in_background=False),
        say("all-done"),
    )


def opencode_work(folder):
    path, task = f"{folder}/a.txt", call("bash", command=COPY_AGAIN)
    return steps(
        "[[think hm]][[say hi]]" + call("write", filePath=path, content=WRITTEN),
        *(call("edit", filePath=path, oldString=old, newString=new) for old, new in EDITS),
        call("bash", command=COPY),
        call("task", description="Copy", prompt=task, subagent_type="general"),
        say("all-done"),
    )


def codex_work(model):
    """Codex offers other tools for each family of names."""

    def shell(command):
        if model.startswith("gpt-6"):
            return call("exec", input=f"text(await tools.exec_command({{cmd: {command!r}}}))")
        return call("exec_command", cmd=command)

    def patch(change):
        text = f"*** Begin Patch\n{change}\n*** End Patch\n"
        if model.startswith("gpt-6"):
            return call("exec", input=f"text(await tools.apply_patch({text!r}))")
        if model.startswith("gpt-5"):
            return call("apply_patch", input=text)
        return shell(f"apply_patch <<'END'\n{text}END")

    if model.startswith("gpt-6"):
        task = {"message": shell(COPY_AGAIN), "task_name": "copy", "fork_turns": "none"}
        delegate = [call("spawn_agent", **task)]
        delegate += [call("wait_agent", timeout_ms=120000)]
    else:
        delegate = [call("tool_search", query="spawn agent")] * model.startswith("gpt-5")
        delegate += [call("spawn_agent", message=shell(COPY_AGAIN))]
        # A subagent that ended during the last answer would make Codex ask once more.
        wait = """until grep -rqs '"type":"task_complete"' ~/.codex/sessions; do sleep 0.1; done"""
        delegate += [call("exec_command", cmd=wait, yield_time_ms=30000), shell("cat c.txt")]
    return steps(
        "[[think hm]][[say hi]]" + patch("*** Add File: a.txt\n+one\n+two"),
        *(patch(f"*** Update File: a.txt\n@@\n-{old}\n+{new}") for old, new in EDITS),
        shell(COPY),
        *delegate,
        say("all-done"),
    )


HERMES_WORK = steps(
    call("write_file", path="note.txt", content="from hermes"),
    call("read_file", path="note.txt"),
    call("terminal", command="cp note.txt copy.txt && echo copied-$((6*7))"),
)


def lookup(k: str) -> str:
    """Look a key up."""
    return k.upper()


def prompts_in(log):
    """Those for a model. hab learns Claude's windows from its /context, which asks none."""
    lines = re.findall(r'.*"method":"session/prompt".*', log)
    return [line for line in lines if '"text":"/context"' not in line]


def requests_in(log):
    """hab's line on each request, which has the reason for a replay."""
    return "\n".join(re.findall(r"req_\w+ POST .*", log))


def folder_for(test):
    return Path(test.enterContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))


def browse(test, url, *flags):
    """The command that opens a URL in a Chromium with a profile of its own."""
    usual = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    usual += ["--no-sandbox"] * (os.geteuid() == 0)
    return ["chromium", *usual, f"--user-data-dir={folder_for(test)}", *flags, url]


needs_chromium = unittest.skipUnless(shutil.which("chromium"), "chromium is not installed")


class WithClients(Served):
    """Each test's client has a HOME of its own, and none of the agents' variables."""

    name, others = "copilot", ("claude", "opencode")
    names = (name, *others)

    def setUp(self):
        super().setUp()
        self.home = folder_for(self)
        self.url = f"{self.hab.url}/v1"

    def client(self, *argv, cwd=None, may_fail=False, **env):
        env = {"HOME": self.home, "PATH": os.environ["PATH"], "LANG": "C.UTF-8", **OFFLINE, **env}
        options = {"cwd": cwd or self.work, "env": env, "timeout": 240}
        done = subprocess.run(argv, input="", capture_output=True, text=True, **options)
        if may_fail:
            return done.stdout + done.stderr
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr + self.requests())
        return done.stdout

    def prompts(self):
        return prompts_in(self.new_log())

    def requests(self):
        return requests_in(self.new_log())


class Clients(WithClients):
    def setUp(self):
        super().setUp()
        self.openai = self.enterContext(openai.OpenAI(base_url=self.url, api_key="not-needed"))

    def test_curl(self):
        body = json.dumps(self.hab.body(say("hello"), stream=True))
        output = self.client("curl", "-sN", f"{self.url}/chat/completions", "-d", body)
        self.assertRegex(output, r'(?s)"content":"hello".*data: \[DONE\]')

    def test_openai_chat(self):
        chat, model = self.openai.chat.completions, self.hab.model
        parsed = chat.parse(model=model, messages=[user(FENCED)], response_format=City)
        self.assertEqual(parsed.choices[0].message.parsed, PARIS)
        messages = [user(call("City", name="Paris", people=2))]
        tools = [openai.pydantic_function_tool(City)]
        with chat.stream(model=model, messages=messages, tools=tools) as stream:
            (made,) = stream.get_final_completion().choices[0].message.tool_calls
        self.assertEqual(made.function.parsed_arguments, PARIS)

    def test_openai_responses(self):
        responses, model = self.openai.responses, self.hab.model
        with responses.stream(model=model, input="[[think hm]][[drip 3]]") as stream:
            deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
            first = stream.get_final_response()
        self.assertEqual(("".join(deltas), first.output_text), ("w0 w1 w2 ",) * 2)
        how = {"previous_response_id": first.id, "text_format": City}
        self.assertEqual(responses.parse(model=model, input=FENCED, **how).output_parsed, PARIS)
        self.assertNotIn("drip", self.prompts()[-1])

    def test_responses_fit_both_schemas(self):
        by_type = {
            member.value: kind
            for name, kind in vars(open_responses).items()
            if name.endswith("StreamingEvent")
            for member in kind.model_fields["type"].annotation
        }
        events = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
        tools = [{"type": "function", **tool("lookup")["function"]}]
        for prompt, more, status in (
            ("[[think hm]][[say hi]]" + call("lookup", k="a"), {"tools": tools}, "completed"),
            (say("{}"), {"text": {"format": {"type": "json_object"}}}, "completed"),
            ("hi", {"instructions": "Be brief.", "reasoning": {"effort": "low"}}, "completed"),
            (say("word " * 200), {"max_output_tokens": 16}, "incomplete"),
            ("[[drip 3]][[break error]]", {}, "failed"),
        ):
            with self.subTest(prompt[:40]):
                streamed = self.hab.post("responses", input=prompt, stream=True, **more).events
                for event in streamed:
                    events.validate_python(event)
                    by_type[event["type"]].model_validate(event)
                self.assertEqual(streamed[-1]["type"], f"response.{status}")
                if status == "failed":
                    continue
                whole = self.hab.post("responses", input=prompt, **more).json
                for response in (
                    whole,
                    self.hab.request("GET", f"/v1/responses/{whole['id']}").json,
                ):
                    open_responses.ResponseResource.model_validate(response)
                    openai.types.responses.Response.model_validate(response)
                    self.assertEqual(response["status"], status)

    def test_ai_sdk_over_two_turns(self):
        first = "[[think hm]][[say hi]]" + call("lookup", k="a")
        argv = ["node", "--input-type=module", "-e", AI_SDK, self.hab.model, first]
        env = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "not-needed"}
        output = self.client(*argv, call("lookup", k="b"), cwd=rig.ROOT / "aisdk", **env)
        # The SDK fills in the schema's default, and hab tells the model so after the result.
        for text, k in zip(json.loads(output), "ab", strict=True):
            self.assertRegex(text, f'^RESULT {k}C\n.*"unit":"C"')
        self.assertEqual(len(self.prompts()), 2, self.requests())
        self.assertNotIn("replayed", self.requests())

    def test_full_context_raises_the_clients_own_errors(self):
        os.environ.update(OFFLINE)  # LiteLLM reads these on import.
        import litellm

        litellm.suppress_debug_info = True
        for stream in (False, True):
            for responses_api in (False, True):
                how = {"base_url": self.url, "api_key": "not-needed", "model": self.hab.model}
                model = ChatOpenAI(use_responses_api=responses_api, streaming=stream, **how)
                with self.subTest("LangChain", stream=stream, responses_api=responses_api):
                    self.assertRaises(ContextOverflowError, model.invoke, FULL)
            for provider, url in (("openai", self.url), ("anthropic", self.hab.url)):
                how = {"api_base": url, "api_key": "not-needed", "stream": stream}
                with (
                    self.subTest("LiteLLM", stream=stream, provider=provider),
                    self.assertRaises(litellm.ContextWindowExceededError),
                ):
                    list(litellm.completion(f"{provider}/{self.hab.model}", [user(FULL)], **how))

    def test_anthropic_models(self):
        client = self.enterContext(anthropic.Anthropic(base_url=self.hab.url, api_key="not-needed"))
        models = [*client.models.list(), client.models.retrieve(self.hab.model)]
        ids = [anthropic.types.ModelInfo.model_validate(model.to_dict()).id for model in models]
        self.assertLessEqual({"acp/claude", "acp/opencode", "acp/copilot/rig/rig-b"}, set(ids))
        self.assertEqual(ids[-1], self.hab.model)

    def test_openai_agents_sdk(self):
        agents.set_tracing_disabled(True)
        client = openai.AsyncOpenAI(base_url=self.url, api_key="not-needed")
        model = agents.OpenAIResponsesModel(self.hab.model, client)
        agent = agents.Agent("Finder", model=model, tools=[agents.function_tool(lookup)])

        async def find():
            async with client:
                return await agents.Runner.run(agent, call("lookup", k="abc"))

        run = asyncio.run(find())
        self.assertEqual((run.final_output, len(self.prompts())), ("RESULT ABC", 1))

    def test_anthropic_tool_loop(self):
        client = self.enterContext(anthropic.Anthropic(base_url=self.hab.url, api_key="not-needed"))
        spec = {"name": "lookup", "input_schema": TOOLS[0]["function"]["parameters"]}
        how = {"model": self.hab.model, "tools": [spec], "thinking": {"type": "adaptive"}}
        messages = [user("[[think hm]][[say hi]]" + call("lookup", k="abc"))]
        with client.messages.stream(messages=messages, max_tokens=999, **how) as stream:
            first = stream.get_final_message()
        thinking, text, use = first.content
        self.assertEqual((thinking.thinking, text.text, use.input), ("hm", "hi", {"k": "abc"}))
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "ABC"}
        messages += [assistant(first.content), user([result])]
        last = client.messages.create(messages=messages, max_tokens=999, **how)
        anthropic.types.Message.model_validate(last.to_dict())
        self.assertEqual((last.content[0].text, len(self.prompts())), ("RESULT ABC", 1))
        self.assertGreater(client.messages.count_tokens(messages=messages, **how).input_tokens, 9)
        how = {"model": self.hab.model, "max_tokens": 999, "output_format": City}
        self.assertEqual(client.messages.parse(messages=[user(FENCED)], **how).parsed_output, PARIS)

    def test_langchain(self):
        for responses_api in (False, True):
            how = {"base_url": self.url, "api_key": "not-needed", "model": self.hab.model}
            model = ChatOpenAI(use_responses_api=responses_api, **how)
            (made,) = model.bind_tools([lookup]).invoke(call("lookup", k="a")).tool_calls
            self.assertEqual((made["name"], made["args"]), ("lookup", {"k": "a"}))
            for method in ("json_schema", "json_mode", "function_calling"):
                prompt = FENCED if "json" in method else call("City", name="Paris", people=2)
                with self.subTest(method, responses_api=responses_api):
                    structured = model.with_structured_output(City, method=method)
                    self.assertEqual(structured.invoke(prompt), PARIS)

    @only_in_all
    def test_aider_edits_a_file(self):
        for name in self.names:
            (self.work / "a.py").write_text("x = 1\n")
            self.client(
                *(rig.ROOT / "aider/bin/aider", "--openai-api-base", self.url),
                *("--openai-api-key", "not-needed", "--model", f"openai/acp/{name}"),
                *("--edit-format", "diff", "--no-show-model-warnings", *AIDER_FLAGS),
                *("--message", say(AIDER_EDIT), "a.py"),
            )
            self.assertEqual((self.work / "a.py").read_text(), "x = 2\n", name)

    def test_hermes_works_then_goes_on(self):
        hermes = [rig.ROOT / "hermes/bin/hermes", "chat", "-Q"]
        for name in self.names:
            with self.subTest(name):
                self.setUp()
                config = self.home / ".hermes/config.yaml"
                config.parent.mkdir()
                model = {"provider": "custom", "base_url": self.url, "api_key": "not-needed"}
                config.write_text(json.dumps({"model": {**model, "default": f"acp/{name}"}}))
                self.assertRegex(
                    self.client(*hermes, "-q", HERMES_WORK), "(?s)from hermes.*copied-42"
                )
                self.assertEqual((self.work / "copy.txt").read_text(), "from hermes")
                self.assertIn("second", self.client(*hermes, "--continue", "-q", say("second")))
                self.assertEqual(list(self.hab.private.rglob("*note.txt")), [])
                turns = [line for line in self.prompts() if "title" not in line[:900]]
                self.assertEqual(len(turns), 2, [line[:300] for line in turns])
                print(f"[{name}: {len(self.prompts())} prompts]", end=" ", file=sys.stderr)
                self.assertNotIn("note.txt", turns[1], "the second turn was replayed")

    @only_in_all
    def test_open_interpreter(self):
        program = (
            "import sys; from interpreter import interpreter as i\n"
            "i.llm.model, i.llm.api_base, i.llm.api_key = 'openai/acp/copilot', sys.argv[1], 'x'\n"
            "i.llm.supports_functions = i.auto_run = i.offline = i.disable_telemetry = True\n"
            "i.llm.context_window, i.llm.max_tokens = 128000, 4096\n"
            "print(i.chat(sys.argv[2], display=False)[-1]['content'])"
        )
        prompt = call("execute", language="shell", code="echo $((6*7))")
        python = rig.ROOT / "interpreter/bin/python"
        output = self.client(python, "-c", program, self.url, prompt)
        self.assertRegex(output, r"RESULT\s+42")

    @only_in_all
    def test_continue_cli(self):
        (self.work / "s.txt").write_text("read by continue")
        model = {"name": "hab", "provider": "openai", "model": self.hab.model, "apiKey": "x"}
        config = {"name": "hab", "version": "1.0.0", "schema": "v1"}
        path = self.work / "config.yaml"
        path.write_text(json.dumps({**config, "models": [{**model, "apiBase": self.url}]}))
        output = self.client("cn", "--config", path, "-p", call("Read", filepath="s.txt"))
        self.assertRegex(output, "(?s)RESULT.*read by continue")

    @needs_chromium
    def test_browser_origins(self):
        allowed, other = Pages(PAGE), Pages(PAGE)
        with serve("copilot", config={"allowed_origins": [allowed.url]}) as server:
            for page, expected in ((allowed, "streamed w0 w1 w2"), (other, "refused TypeError")):
                self.addCleanup(page.close)
                argv = browse(self, f"{page.url}/?hab={server.url}", "--remote-debugging-port=0")
                with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as browser:
                    try:
                        said = eventually(lambda page=page: [p for p in page.hits if "/said/" in p])
                    finally:
                        browser.terminate()
                self.assertIn(expected, said[0])
        self.assertEqual(len(self.model.requests()), 1)


class CodingClients(WithClients):
    """Coding agents as clients, told nothing but the URL, the key and the model."""

    @classmethod
    def setUpClass(cls):
        config = {"models": {"gpt-*": "acp/copilot"}}
        cls.hab = cls.enterClassContext(
            serve(*cls.names, "gemini", "codex", config=config, flags=["-v"])
        )

    def claude(self, model, *words, **how):
        env = {"ANTHROPIC_BASE_URL": self.hab.url, "ANTHROPIC_AUTH_TOKEN": "not-needed"}
        return self.client(CLAUDE, *CLAUDE_FLAGS, *words, ANTHROPIC_MODEL=model, **env, **how)

    def codex(self, model, *words, **how):
        provider = f'model_providers.hab={{name="hab", base_url="{self.url}"}}'
        settings = ["-c", provider, "-c", "model_provider=hab", "-m", model]
        return self.client("codex", *settings, *CODEX_FLAGS, *words, **how)

    def opencode(self, model, *words):
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": self.url}}
        config = {"model": f"hab/{model}", "provider": {"hab": {**provider, "models": {model: {}}}}}
        return self.client("opencode", "run", *words, OPENCODE_CONFIG_CONTENT=json.dumps(config))

    def hermes(self, model, *words, **how):
        settings = {"provider": "custom", "base_url": self.url, "api_key": "x", "default": model}
        (self.home / ".hermes").mkdir(exist_ok=True)
        (self.home / ".hermes/config.yaml").write_text(json.dumps({"model": settings}))
        return self.client(rig.ROOT / "hermes/bin/hermes", "chat", "-Q", "-q", *words, **how)

    @only_in_all
    def test_no_client_retries_a_refusal(self):
        """The agent is Codex, which passes on the words of a refusal but not its status."""
        # Claude Code sends six requests before it reports such a 400.
        for client, most in ((self.claude, 6), (self.codex, 1), (self.hermes, 1)):
            with self.subTest(client.__name__):
                self.setUp()
                client("acp/codex", failing(400, "This request is not allowed."), may_fail=True)
                statuses = re.findall(r"POST \S+ (\d+)", self.requests())
                self.assertEqual(set(statuses), {"400"})
                self.assertLessEqual(len(statuses), most)

    def check_two_turns(self, client, model, work, again, prompts, replays=()):
        """`prompts` is for the first turn. The second must cost one, in the same session."""
        self.assertIn("all-done", client(model, work))
        self.assertEqual((self.work / "c.txt").read_text(), EDITED)
        first = len(self.prompts())
        self.assertIn("second-turn", client(model, *again, say("second-turn")))
        reasons = re.findall(r"replayed \((.*?)\)", self.requests())
        cost = (first, len(self.prompts()) - first, reasons)
        self.assertEqual(cost, (prompts, 1, list(replays)), self.requests())

    def test_claude_code(self):
        for model in ("acp/copilot", "acp/opencode"):
            with self.subTest(model):
                self.setUp()
                self.check_two_turns(self.claude, model, claude_work(self.work), ["--continue"], 2)

    def test_codex(self):
        for model, prompts, replays in (
            ("acp/copilot", 2, []),
            ("acp/claude", 2, []),
            ("gpt-5.5", 3, ["tools changed"]),  # Its search for a tool adds that tool.
            ("gpt-6-sol", 2, []),
        ):
            with self.subTest(model):
                self.setUp()
                work, again = codex_work(model), ["resume", "--last"]
                self.check_two_turns(self.codex, model, work, again, prompts, replays)

    def test_opencode(self):
        work = opencode_work(self.work)  # Its title costs the third prompt.
        self.check_two_turns(self.opencode, "acp/copilot", work, ["--continue"], 3)

    @only_in_all
    def test_claude_code_reads_a_pdf_and_goes_on(self):
        for model, seen in (
            ("acp/copilot", "A PDF stood here"),
            ("acp/gemini", base64.b64encode(PDF).decode()),
        ):
            with self.subTest(model):
                self.setUp()
                (self.work / "a.pdf").write_bytes(PDF)
                work = steps(call("Read", file_path=f"{self.work}/a.pdf"), say("all-done"))
                self.assertIn("all-done", self.claude(model, work))
                self.assertIn("second-turn", self.claude(model, "--continue", say("second-turn")))
                self.assertEqual(len(self.prompts()), 2, self.requests())
                self.assertIn(seen, self.model.text())

    @only_in_all
    def test_codex_knows_a_full_context(self):
        self.assertIn("ran out of room", self.codex("acp/copilot", FULL, may_fail=True))

    @only_in_all
    def test_hermes_shortens_a_full_context(self):
        rounds = [call("terminal", command=f"seq {n}000 {n}999") for n in range(1, 10)]
        self.hermes("acp/copilot", steps(*rounds * 2, FULL), may_fail=True)
        self.assertIn("context_length_exceeded", self.requests())
        requests = self.model.requests()
        refused = next(request for request in requests if not request["size"])
        later = requests[requests.index(refused) + 1 :]
        sizes = [len(json.dumps(request["body"])) for request in (refused, *later)]
        self.assertLess(min(sizes), 0.9 * sizes[0], f"{sizes}\n{self.requests()}")

    @only_in_all
    def test_claude_code_compacts_a_full_context(self):
        # The hook only scripts the model's answer to the request for a summary.
        hook = {"type": "command", "command": f"echo '[[anew]]{say('the-summary')}'"}
        settings = json.dumps({"hooks": {"PreCompact": [{"hooks": [hook]}]}})
        work = steps(*(call("Bash", command=f"echo round-{n}") for n in range(3)), FULL)
        flags = ["--settings", settings, "--verbose", "--output-format", "stream-json"]
        output = self.claude("acp/copilot", work, *flags)
        self.assertIn('"subtype":"compact_boundary"', output)
        self.assertIn("context_length_exceeded", self.requests())
        last = json.dumps(self.model.requests()[-1])
        self.assertIn("the-summary", last)
        self.assertNotIn("round-0", last)
