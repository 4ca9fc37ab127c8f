"""Real clients on hab, with real agents behind it."""

import json
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

import agents
import anthropic
import openai
import pydantic
import rig
from langchain_openai import ChatOpenAI
from served import Pages, Served, call, say, serve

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


def lookup(k: str) -> str:
    """Look a key up."""
    return k.upper()


class Clients(Served):
    names = ("copilot", "claude", "opencode")

    def setUp(self):
        super().setUp()
        self.url = f"{self.hab.url}/v1"
        self.openai = self.enterContext(openai.OpenAI(base_url=self.url, api_key="not-needed"))

    def client(self, *argv, **env):
        options = {"cwd": self.work, "env": {**os.environ, "PYTHONPATH": "", **env}, "timeout": 240}
        done = subprocess.run(argv, input="", capture_output=True, text=True, **options)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout + done.stderr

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
        adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
        function = {"type": "function", **tool("lookup", strict=False)["function"]}
        prompt = "[[think hm]][[say hi]]" + call("lookup", k="a")
        for event in self.hab.post("responses", input=prompt, tools=[function], stream=True).events:
            adapter.validate_python(event)  # the SDK's own types, strictly
        with responses.stream(model=model, input="[[think hm]][[drip 3]]") as stream:
            deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
            first = stream.get_final_response()
        self.assertEqual(("".join(deltas), first.output_text), ("w0 w1 w2 ",) * 2)
        how = {"previous_response_id": first.id, "text_format": City}
        self.assertEqual(responses.parse(model=model, input=FENCED, **how).output_parsed, PARIS)
        self.assertNotIn("drip", self.prompts()[-1])

    def test_openai_agents_sdk(self):
        agents.set_tracing_disabled(True)
        client = openai.AsyncOpenAI(base_url=self.url, api_key="not-needed")
        model = agents.OpenAIResponsesModel(self.hab.model, client)
        agent = agents.Agent("Finder", model=model, tools=[agents.function_tool(lookup)])
        run = agents.Runner.run_sync(agent, call("lookup", k="abc"))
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

    def test_aider_edits_a_file(self):
        edit = "a.py\n```python\n<<<<<<< SEARCH\nx = 1\n=======\nx = 2\n>>>>>>> REPLACE\n```\n"
        quiet = "--no-check-update --no-show-release-notes --no-analytics --no-show-model-warnings"
        quiet += " --no-pretty --no-fancy-input --no-detect-urls --no-git --yes-always"
        for name in self.names:
            (self.work / "a.py").write_text("x = 1\n")
            self.client(
                *(rig.ROOT / "aider/bin/aider", "--openai-api-base", self.url),
                *("--openai-api-key", "not-needed", "--model", f"openai/acp/{name}"),
                *("--edit-format", "diff", *quiet.split(), "--message", say(edit), "a.py"),
                LITELLM_LOCAL_MODEL_COST_MAP="True",
            )
            self.assertEqual((self.work / "a.py").read_text(), "x = 2\n", name)

    def test_hermes_works_then_goes_on(self):
        work = call("write_file", path="note.txt", content="from hermes") + "[[then]]"
        work += call("read_file", path="note.txt") + "[[then]]"
        work += call("terminal", command="cp note.txt copy.txt && echo copied-$((6*7))")
        hermes = [rig.ROOT / "hermes/bin/hermes", "chat", "-Q"]
        config = Path.home() / ".hermes/config.yaml"
        config.parent.mkdir(exist_ok=True)
        for name in self.names:
            with self.subTest(name):
                self.setUp()
                model = {"provider": "custom", "base_url": self.url, "api_key": "not-needed"}
                config.write_text(json.dumps({"model": {**model, "default": f"acp/{name}"}}))
                self.assertRegex(self.client(*hermes, "-q", work), "(?s)from hermes.*copied-42")
                self.assertEqual((self.work / "copy.txt").read_text(), "from hermes")
                self.assertIn("second", self.client(*hermes, "--continue", "-q", say("second")))
                self.assertEqual(list(self.hab.private.rglob("*note.txt")), [])
                turns = [line for line in self.prompts() if "title" not in line[:900]]
                self.assertEqual(len(turns), 2, [line[:300] for line in turns])
                print(f"[{name}: {len(self.prompts())} prompts]", end=" ", file=sys.stderr)
                self.assertNotIn("note.txt", turns[1], "the second turn was replayed")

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
        output = self.client(
            python, "-c", program, self.url, prompt, LITELLM_LOCAL_MODEL_COST_MAP="True"
        )
        self.assertRegex(output, r"RESULT\s+42")

    def test_continue_cli(self):
        (self.work / "s.txt").write_text("read by continue")
        model = {"name": "hab", "provider": "openai", "model": self.hab.model, "apiKey": "x"}
        config = {"name": "hab", "version": "1.0.0", "schema": "v1"}
        path = self.work / "config.yaml"
        path.write_text(json.dumps({**config, "models": [{**model, "apiBase": self.url}]}))
        output = self.client("cn", "--config", path, "-p", call("Read", filepath="s.txt"))
        self.assertRegex(output, "(?s)RESULT.*read by continue")

    @unittest.skipUnless(shutil.which("chromium"), "chromium is not installed")
    def test_browser_origins(self):
        allowed, other = Pages(PAGE), Pages(PAGE)
        flags = "--headless --disable-gpu --no-first-run --disable-background-networking"
        flags += f" --remote-debugging-port=0 --user-data-dir={self.work}" + " --no-sandbox" * (
            os.geteuid() == 0
        )
        with serve("copilot", config={"allowed_origins": [allowed.url]}) as server:
            for page, expected in ((allowed, "streamed w0 w1 w2"), (other, "refused TypeError")):
                self.addCleanup(page.close)
                argv = ["chromium", *flags.split(), f"{page.url}/?hab={server.url}"]
                with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as browser:
                    try:
                        said = eventually(lambda page=page: [p for p in page.hits if "/said/" in p])
                    finally:
                        browser.terminate()
                self.assertIn(expected, said[0])
        self.assertEqual(len(self.model.requests()), 1)
