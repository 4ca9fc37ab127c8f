"""What the client gets from each real agent when the model, or the machine, misbehaves."""

import socket
import subprocess
import time
from urllib.parse import quote

import rig
from model_script import offered
from served import call, main, own_word, say, serve, tool_loop
from wire import declarations, strings

from test_hab import TOOLS, alive, assistant, eventually, kill, remove_tree, results, tool, user

BREAKS = ("reset", "eof", "error")
LONG_NUMBER = 1187654321098765433
CONTINUED = [user(say("one")), assistant("one"), user("[[anew]]" + say("two"))]
TEXT = {"type": "string"}
POINT = {"type": "object", "properties": {"x": {"type": "number", "description": "Told: across."}}}
PAIR = {"type": "array", "prefixItems": [TEXT, POINT]}


def holding(inner, **more):
    """The schema of an object whose one property is `v`."""
    return {"type": "object", "properties": {"v": {**inner, "description": "Told: v."}}, **more}


# Each name has a schema and arguments that fit it. A description that opens "Told" must arrive.
SCHEMAS = {
    "no_schema": (None, {}),
    "empty": ({}, {}),
    "nulls": ({"type": "object", "properties": None, "required": None}, {}),
    "null_required": (holding(TEXT, required=None), {"v": "a"}),
    "untyped": (holding({}), {"v": [1, {"a": None}]}),
    "titled": (holding({"title": "V"}), {"v": 1}),
    "type_list": (holding({"type": ["string", "null"]}, required=["v"]), {"v": None}),
    "any_of": (holding({"anyOf": [TEXT, {"type": "null"}], "default": None}), {"v": None}),
    "one_of": (holding({"oneOf": [TEXT, POINT]}), {"v": {"x": 1.5}}),
    "all_of": (holding({"allOf": [POINT]}), {"v": {"x": 1.5}}),
    "top_any_of": (holding(TEXT, anyOf=[{"required": ["v"]}, {"required": ["w"]}]), {"v": "a"}),
    "defs": (holding({"$ref": "#/$defs/P"}, **{"$defs": {"P": POINT}}), {"v": {"x": 2}}),
    "draft_7": (
        {
            **holding({"$ref": "#/definitions/P"}, definitions={"P": POINT}),
            "$schema": "http://json-schema.org/draft-07/schema#",
        },
        {"v": {"x": 2}},
    ),
    "recursive": (holding({"type": "array", "items": {"$ref": "#"}}), {"v": [{"v": []}]}),
    "const": (holding({"const": "a"}), {"v": "a"}),
    "number_enum": (holding({"type": "integer", "enum": [1, 2]}), {"v": 2}),
    "limits": (holding({**TEXT, "pattern": r"^\p{L}+$", "maxLength": 5000}), {"v": "é"}),
    "format": (holding({**TEXT, "format": "date"}), {"v": "2027-01-02"}),
    "draft_4": (holding({"type": "number", "minimum": 0, "exclusiveMinimum": True}), {"v": 1}),
    "bare_array": (holding({"type": "array"}), {"v": [1, "a"]}),
    "tuple": (holding(PAIR), {"v": ["a", {"x": 1}]}),
    "closed_tuple": (holding({**PAIR, "items": False}), {"v": ["a", {"x": 1}]}),
    "open_tuple": (holding({**PAIR, "items": {"type": "number"}}), {"v": ["a", {"x": 1}, 2]}),
    "old_tuple": (holding({"type": "array", "items": [TEXT, TEXT]}), {"v": ["a", "b"]}),
    "map": (
        holding({"type": "object", "propertyNames": TEXT, "additionalProperties": POINT}),
        {"v": {"a": {"x": 1}}},
    ),
    "booleans": ({"type": "object", "properties": {"v": True, "w": False}}, {"v": 1}),
    "odd_names": ({"type": "object", "properties": {"$v[]": TEXT, "-n": TEXT}}, {"-n": "a"}),
    "large": (
        {
            "type": "object",
            "properties": {
                f"p{n}": {**TEXT, "description": f"Told: {n}, {'at length, ' * 20}and so on."}
                for n in range(100)
            },
        },
        {"p99": "a"},
    ),
}


def function(name, schema):
    spec = {"name": name, "description": f"Told: {name}.", "parameters": schema}
    return {"type": "function", "function": {k: v for k, v in spec.items() if v is not None}}


def is_models_error(answer):
    """Whether the client got the error event that the model sent, with the model's words."""
    error = answer.error or {"code": ""}
    return error["code"] == "agent_error" and "The server had an error" in error["message"]


def inner_processes(server, word=""):
    """The ids of the processes that hab's agents have started, with that word in their command."""
    listing = subprocess.check_output(["ps", "-wweo", "pid=,ppid=,args="], text=True)
    rows = [line.split(None, 2) for line in listing.splitlines()]
    agents = {pid for pid, parent, _ in rows if int(parent) == server.process.pid}
    return [int(pid) for pid, parent, command in rows if parent in agents and word in command]


class FaultChecks:
    """What must hold on each real agent. Where an agent gives no sign, its class says so."""

    window = 200_000
    early_window = 0  # what hab lists until the first answer, if the agent is late to report it
    length, filtered = "length", "content_filter"
    filtered_after_result = ""  # the finish reason there, if it differs from `filtered`
    tells_retry_after = False
    exact_numbers = False
    setting = ""  # the setting that points the agent at its model

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        deadline = time.monotonic() + cls.hab.timeout  # A busy machine's first list comes early.
        early = cls.early_window or cls.window
        while early and cls.listed_window() != early and time.monotonic() < deadline:
            time.sleep(0.5)
        cls.first_window = cls.listed_window()

    @classmethod
    def listed_window(cls):
        return cls.hab.request("GET", f"/v1/models/{cls.hab.model}").json["context_window"]

    def test_break_in_text(self):
        self.hab.chat("hi")  # Goose's sign of an early end counts only after a whole answer.
        for how in BREAKS:
            for stream in (False, True):
                with self.subTest(how, stream=stream):
                    start = f"{own_word()} one "
                    prompt = f"{say(start)}[[break {how}]]{say('two')}"
                    answer = self.hab.chat(prompt, stream=stream)
                    if is_models_error(answer):
                        self.assertIn(answer.streamed["content"].strip(), ("", start.strip()))
                    elif stream and answer.error:
                        self.assertEqual(answer.error["code"], "stream_broken", answer.raw)
                        self.assertEqual(answer.streamed["content"].strip(), start.strip())
                    else:
                        self.assertEqual((answer.text, answer.finish), (f"{start}two", "stop"))

    def test_break_in_the_second_call(self):
        for how in BREAKS:
            with self.subTest(how):
                word = own_word()
                prompt = f"{call('lookup', k=word)}[[break {how}]]{call('other', k='bb')}"
                messages, made = [user(prompt)], []
                answer = self.hab.chat(messages, tools=TOOLS, stream=True)
                while not answer.error and answer.calls and len(made) < 4:
                    made += answer.calls
                    messages += results(answer.message)
                    answer = self.hab.chat(messages, tools=TOOLS, stream=True)
                first, second = ["lookup", {"k": word}], ["other", {"k": "bb"}]
                if is_models_error(answer):
                    self.assertIn(made + answer.streamed["tool_calls"], ([], [first]))
                    continue
                # An agent may keep the whole call, and ask its model on from that call's result.
                self.assertIn(made, ([first, second], [first]))
                self.assertRegex(answer.text, f"(?s)^RESULT .*{word.upper()}")

    @main
    def test_output_limit_and_filter(self):
        for how, finish in (("length", self.length), ("filter", self.filtered)):
            for stream in (False, True):
                with self.subTest(how, stream=stream):
                    answer = self.hab.chat(f"{say('so far')}[[end {how}]]", stream=stream)
                    self.assertEqual((answer.text, answer.finish), ("so far", finish))
        answer = self.hab.chat(say("whole"))
        self.assertEqual((answer.text, answer.finish), ("whole", "stop"))

    def test_faults_after_a_result(self):
        start = f"{own_word()} one "
        for ending, text, finish in (
            (f"[[break eof]]{say('two')}", f"{start}two", "stop"),
            ("[[end length]]", start, self.length),
            ("[[end filter]]", start, self.filtered_after_result or self.filtered),
        ):
            with self.subTest(ending):
                messages = [user(f"{call('lookup', k='a')}[[then]]{say(start)}{ending}")]
                made = self.hab.chat(messages, tools=TOOLS).message
                # The model reads this result as its script only in a replayed transcript.
                messages += results(made, lambda _: f"[[anew]]{say(start)}{say('two')}")
                answer = self.hab.chat(messages, tools=TOOLS)
                self.assertEqual((answer.text, answer.finish), (text, finish))

    def test_rate_limit_is_not_waited_out(self):
        answer = self.hab.chat("[[fail 429 after=50]]", stream=True)
        self.assertEqual((answer.status, answer.error["code"]), (429, "rate_limit_exceeded"))
        times = [request["time"] for request in self.model.requests()]
        self.assertLess(times[-1] - times[0], 50)
        if self.tells_retry_after:
            # The agent reports its own wait, to which it may add a random part.
            self.assertIn(int(answer.headers["Retry-After"]), range(45, 65))
        else:
            self.assertNotIn("Retry-After", answer.headers)

    def test_overload_and_quota(self):
        for status, words, expected in (
            (529, "Overloaded", (503, "overloaded")),
            (503, "The model is overloaded.", (503, "overloaded")),
            (402, "Insufficient credits.", (429, "insufficient_quota")),
            (400, "Your credit balance is too low.", (429, "insufficient_quota")),
        ):
            with self.subTest(status):
                answer = self.hab.chat(f"[[fail {status} say={quote(words)}]]")
                self.assertEqual((answer.status, answer.error["code"]), expected, answer.raw)
        self.assertEqual(self.hab.chat("hi").text, "ok")

    def test_long_number_is_exact_or_an_error(self):
        tools = [function("lookup", holding({"type": "integer"}))]
        prompt = "[[then]]".join([call("lookup", v=LONG_NUMBER)] * 2)
        answer = self.hab.chat(prompt, tools=tools)
        if self.exact_numbers:
            self.assertEqual(answer.calls, [["lookup", {"v": LONG_NUMBER}]])
        else:
            self.assertEqual((answer.status, answer.error["code"]), (502, "invalid_model_output"))
            self.assertIn("Write it as a string", self.model.text())

    def test_undeclared_arguments_are_kept(self):
        arguments = {"k": "a", "more": [1, {"b": None}], "description": "A few words"}
        answer = self.hab.chat(call("lookup", **arguments), tools=TOOLS)
        self.assertEqual(answer.calls, [["lookup", arguments]])

    def test_arguments_that_agents_take_for_titles(self):
        tools = [
            tool(name, ("k", "command", "description")) for name in ("run", "mcp__files__list")
        ]
        for name, key in (
            ("run", "command"),
            ("run", "description"),
            ("mcp__files__list", "command"),
        ):
            with self.subTest(name, key=key):
                arguments = {"k": "aa", key: "list the files"}
                rounds, text = tool_loop(self.hab, call(name[-3:], **arguments), tools)
                self.assertEqual(rounds, [[[name, arguments]]])
                self.assertRegex(text, "(?s)^RESULT .*AA")

    @main
    def test_json_result_is_unchanged(self):
        data = f'{{"version": 1.10,  "id": {LONG_NUMBER}, "size": 1e3}}'
        tool_loop(self.hab, call("lookup", k="a"), value=lambda _: data)
        self.assertIn(data, "".join(strings(self.last_request())))

    def test_schemas_reach_the_model_and_are_callable(self):
        tools = [function(f"use_{name}", schema) for name, (schema, _) in SCHEMAS.items()]
        messages = [user("hi")]
        messages.append(self.hab.chat(messages, tools=tools).message)
        declared = dict(declarations(self.last_request()))
        for spec, (_, arguments) in zip((t["function"] for t in tools), SCHEMAS.values()):
            with self.subTest(spec["name"]):
                (seen,) = [found for name, found in declared.items() if name.endswith(spec["name"])]
                heard = "\n".join(strings(seen))
                told = [text for text in strings(spec) if text.startswith("Told")]
                self.assertEqual([text for text in told if text not in heard], [], seen)
                # A model follows the schema that it is shown, in which hab may nest the arguments.
                given = {"arguments": arguments} if "arguments" in strings(seen) else arguments
                messages.append(user("[[anew]]" + call(spec["name"], **given)))
                answer = self.hab.chat(messages, tools=tools)
                self.assertEqual(answer.calls, [[spec["name"], arguments]], answer.raw)
                messages += results(answer.message, lambda _: "done")
                messages.append(self.hab.chat(messages, tools=tools).message)

    def test_long_loop_of_identical_calls(self):
        messages = [user("[[then]]".join([call("lookup", k="a")] * 105))]
        for _ in range(105):
            answer = self.hab.chat(messages, tools=TOOLS)
            self.assertEqual(answer.calls, [["lookup", {"k": "a"}]], answer.raw)
            messages += results(answer.message)
        self.assertRegex(self.hab.chat(messages, tools=TOOLS).text, "^RESULT")
        self.assertEqual(len(self.prompts()), 1)

    @main
    def test_window_is_known_before_the_first_answer(self):
        self.assertEqual(self.hab.chat("hi").text, "ok")
        windows = self.first_window, self.listed_window()
        self.assertEqual(windows, (self.early_window or self.window, self.window))

    def test_private_directory_is_removed(self):
        self.assertEqual(self.hab.chat(say("one")).text, "one")
        before = set(offered(self.last_request()))
        for path in list(self.hab.private.glob("hab-*")):
            remove_tree(path)
        for messages in (CONTINUED, say("two")):
            self.assertEqual(self.hab.chat(messages).text, "two")
            self.assertEqual(set(offered(self.last_request())), before)

    def test_settings_that_point_at_hab(self):
        name = self.name
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        rig.furnish(self.work)
        for path in map(self.work.joinpath, rig.AGENTS[name]["files"]):
            path.write_text(path.read_text().replace(rig.MODEL_URL, url))
        env = {key: value.replace("{URL}", url) for key, value in rig.AGENTS[name]["env"].items()}
        # The alias would let another agent answer in this one's name.
        config = {"port": port, "models": {"*": "acp/echo"}}
        with serve(name, config=config, env={**env, "HOME": str(self.work)}) as server:
            answer = server.chat("hi")
            self.assertEqual(answer.status, 502, answer.raw)
            self.assertEqual(answer.error["code"], "agent_loop", answer.raw)
            self.assertIn(self.setting, answer.error["message"])
            self.assertEqual(server.chat("hi", model="other").text, "hi")


class InnerProcessChecks:
    """For an agent that runs its model in a further process."""

    def test_inner_process_dies_while_idle(self):
        for messages in (CONTINUED, say("two")):
            self.assertEqual(self.hab.chat(say("one")).text, "one")
            inner = inner_processes(self.hab)
            self.assertTrue(inner)
            for pid in inner:
                kill(pid)
            eventually(lambda inner=inner: not any(map(alive, inner)))
            self.assertEqual(self.hab.chat(messages).text, "two")
