"""Each real agent against a vendor that refuses what is malformed, and words errors its own way."""

import base64
from urllib.parse import quote

import rig
from context_checks import called, image, one_round, with_part
from fault_checks import TEXT, function, holding
from served import call, main, own_word, per_dialect, result_block, serve

from test_hab import TOOLS, assistant, results, user

FULL, SPENT = (400, "context_length_exceeded"), (429, "insufficient_quota")
EXTRA_USAGE = (
    "You're out of extra usage. Add more at claude.ai/settings/usage and keep going.",
    "Third-party apps now draw from your extra usage, not your plan limits.",
)
NO_LICENCE = "You do not have a valid license of this product. Please contact your administrator."
BAD_SETTING = "Unsupported value: 'top_p' is not supported with this model."
# Each row has the model's status and words, and the client's status and code.
ERRORS = (
    (400, BAD_SETTING, (400, "model_error")),
    (413, "Request exceeds the maximum allowed number of bytes.", FULL),
    (400, "InvalidParameter: Range of input length should be [1, 129024]", FULL),
    *((400, words, SPENT) for words in EXTRA_USAGE),
)
OTHER_IMAGES = {
    "bmp": b"BM:\0\0\0\0\0\0\x006\0\0\0(\0\0\0\1\0\0\0\1\0\0\0\1\0\x18" + bytes(29),
    "svg+xml": b'<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>',
    "tiff": b"II*\0\x08\0\0\0" + bytes(24),
}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def failing(status, words):
    return f"[[fail {status} say={quote(words)}]]"


def image_part(kind, encoded):
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{encoded}"}}


def data_of(picture):
    return picture["image_url"]["url"].partition(",")[2]


def awkward_histories():
    """Each history that a client may send, and that some vendor refuses as it stands."""
    calling = {**assistant("\n\n"), "tool_calls": [called("lookup", 1)]}
    mislabelled = with_part("See this.", image_part("jpeg", data_of(image(5))))
    ending = [assistant("Done."), user("Go on.")]
    return {
        "blank text beside a call": [user("hi"), *results(calling), *ending],
        "a blank assistant's message": [user("hi"), assistant(" \n"), user("Well?"), *ending],
        "an empty result": [user("hi"), *one_round(""), *ending],
        "an opening call": [*one_round("found"), *ending],
        "an ending in mid-loop": [user("hi"), *one_round("found")],
        "a PNG labelled JPEG, earlier": [user(mislabelled), *ending],
        "a PNG labelled JPEG, newest": [user(mislabelled)],
    }


class VendorChecks:
    """What must hold on each real agent, and on each dialect that it speaks."""

    def assert_nothing_refused(self, answer):
        self.assertEqual([r["refused"] for r in self.model.requests() if r["refused"]], [])
        self.assertEqual(answer.status, 200, answer.raw)
        self.assertNotIn("API Error", answer.raw)

    @per_dialect
    def test_no_history_is_refused(self):
        for case, messages in awkward_histories().items():
            with self.subTest(case):
                self.model = rig.ModelLog()
                self.assert_nothing_refused(self.hab.chat(messages, tools=TOOLS))
                self.assertEqual(len(self.model.requests()), 1)

    @per_dialect
    def test_an_empty_error_is_not_refused(self):
        asking = user(call("lookup", k="a"))
        seeded = [{"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {"k": "b"}}]
        for case, made in (
            ("live", self.hab.messages([asking]).json["content"]),
            ("seeded", seeded),
        ):
            with self.subTest(case):
                self.model = rig.ModelLog()
                failed = user([result_block(made, "", is_error=True)])
                self.assert_nothing_refused(self.hab.messages([asking, assistant(made), failed]))

    @per_dialect
    def test_alternatives_at_the_top_of_a_schema_are_not_refused(self):
        for keyword in ("anyOf", "oneOf", "allOf"):
            with self.subTest(keyword):
                self.model = rig.ModelLog()
                tools = [function("either", holding(TEXT, **{keyword: [{"required": ["v"]}]}))]
                self.assert_nothing_refused(self.hab.chat("hi", tools=tools))

    def assert_seen_or_named(self, messages, count):
        """The model has accepted that many images, or the client has a 400 that speaks of one."""
        self.model = rig.ModelLog()
        answer = self.hab.chat(messages)
        if answer.error:
            self.assertEqual(answer.status, 400, answer.raw)
            self.assertRegex(answer.error["message"], "(?i)image")
        else:
            self.assertEqual(answer.text, "ok")
            self.assertEqual(sum(text.startswith("<media ") for _, text in self.last_seen()), count)

    @per_dialect
    def test_an_image_reaches_the_model_or_is_a_400(self):
        cases = {
            kind: [image_part(kind, base64.b64encode(data).decode())]
            for kind, data in OTHER_IMAGES.items()
        }
        cases["21 wide ones"] = [image(n, width=2560) for n in range(21)]
        for case, pictures in cases.items():
            for place, rest in (("newest", []), ("earlier", [assistant("Yes."), user("Go on.")])):
                with self.subTest(case, place=place):
                    content = [{"type": "text", "text": own_word()}, *pictures]
                    self.assert_seen_or_named([user(content), *rest], len(pictures))

    @main
    def test_errors_in_a_vendors_own_words(self):
        for status, words, expected in ERRORS:
            with self.subTest(words):
                self.model = rig.ModelLog()
                answer = self.hab.chat(failing(status, words))
                self.assertEqual((answer.status, answer.error["code"]), expected, answer.raw)
                # A request of the row before, such as Goose's try at a summary, may come late.
                own = [each for each in self.model.requests() if quote(words) in str(each)]
                # Claude itself sends three requests before it reports a 400, and Goose four.
                self.assertIn(len(own), range(1, 5 if self.name == "goose" else 4))

    @per_dialect
    def test_a_400_that_is_not_the_historys_fault_costs_no_second_prompt(self):
        for words in (BAD_SETTING, EXTRA_USAGE[0]):
            with self.subTest(words):
                self.setUp()
                messages = [user(own_word()), assistant("Hello."), user(failing(400, words))]
                self.assertIn(self.hab.chat(messages).status, (400, 429))
                self.assertEqual(len(self.prompts()), 1)

    def check_list_moves_on(self, status, words, expected):
        """The agent's own name gives that status, and a list answers from its next model."""
        with serve(self.name, config={"models": {"best": [f"acp/{self.name}", "acp/echo"]}}) as hab:
            moved = hab.chat(failing(status, words), model="best")
            direct = hab.chat(failing(status, words))
        self.assertEqual(
            (direct.status, moved.json.get("model")), (expected, "acp/echo"), moved.raw
        )


class EffortChecks:
    """For an agent that offers levels of effort. `effort_in` finds the level in a request."""

    def test_a_thinking_budget_becomes_an_effort(self):
        levels = []
        for thinking in ({"type": "disabled"}, {"type": "enabled", "budget_tokens": 30_000}):
            answer = self.hab.messages([user("hi")], thinking=thinking, max_tokens=32_000)
            self.assertEqual(answer.status, 200, answer.raw)
            levels.append(self.effort_in(self.last_request()))
        self.assertIn(levels[0], EFFORTS[:3], levels)
        self.assertIn(levels[1], EFFORTS[4:], levels)
