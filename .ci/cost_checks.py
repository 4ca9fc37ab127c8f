"""What requests cost on each real agent: the prompt cache, and hab's meter."""

import contextlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import rig
from model_prefix import units
from served import call, main, own_word, say

from test_hab import TOOLS, assistant, eventually, results, system, user

JSON_OBJECT = {"type": "json_object"}


def long_text(size):
    """Text of about that many bytes, which no earlier request has put in the cache."""
    return f"{own_word()} " + "Follow the rule in this line, with care. " * (size // 41) + "Thanks."


def text_up_to(word, request):
    """All that the model reads before that word, in the order in which a cache reads it."""
    before, found, _ = "\n".join(units(request["body"])).partition(word)
    assert found, f"{word} did not reach the model"
    return before


class CacheChecks:
    """Two requests that start alike reach the model starting alike, and no further than that."""

    def assert_same_start(self, word, requests):
        texts = [text_up_to(word, request) for request in requests]
        at = len(os.path.commonprefix(texts))
        partings = {text[max(0, at - 60) : at + 40] for text in texts}
        self.assertEqual(len(set(texts)), 1, f"The requests part at byte {at}: {partings}")

    def ask(self, messages, **more):
        """Returns the request that reached the model."""
        self.assertEqual(self.hab.chat(messages, tools=TOOLS, **more).status, 200)
        return self.model.requests()[-1]

    @main
    def test_new_chats_start_alike(self):
        last_word = own_word()
        shared = system(f"{long_text(2000)} {last_word}")
        self.assert_same_start(last_word, [self.ask([shared, user(own_word())]) for _ in range(3)])

    def replays(self):
        """Aider's way: the newest message comes with a reminder, which the history then lacks."""
        word = own_word()
        messages = [system(long_text(2000)), user(long_text(60_000)), assistant(f"Noted. {word}")]
        requests = []
        for n in range(4):
            requests.append(self.ask([*messages, user(f"Question {n}. Remember the rules.")]))
            messages += [user(f"Question {n}."), assistant("ok")]
        return word, requests

    @main
    def test_replays_start_alike(self):
        self.assert_same_start(*self.replays())

    def words_in(self, request):
        return set(re.findall(r"chat-\w+-word", json.dumps(request["body"])))

    def test_live_chats_never_see_each_other(self):
        """The chats share all that a directory or an id may be named after."""
        shared = [system(long_text(500)), user("Hello."), assistant("Yes?")]

        def turn(messages, word):
            messages.append(user(f"{word} {call('lookup', k=word)}[[then]]{say(word)}"))
            messages += results(self.hab.chat(messages, tools=TOOLS).message, lambda a: a["k"])

        def finish(messages, word):
            answer = self.hab.chat(messages, tools=TOOLS)
            self.assertEqual(answer.text, word)
            messages.append(answer.message)

        words = [f"chat-{own_word()}-word" for _ in range(3)]
        chats = [list(shared), list(shared), shared[:1]]
        with ThreadPoolExecutor() as pool:
            for each in (map, pool.map):  # The chats go on in turn, and then at the same time.
                for step in (turn, finish):
                    list(each(step, chats, words))
        found = [self.words_in(request) for request in self.model.requests()]
        self.assertEqual([each for each in found if len(each) != 1], [])
        self.assertEqual(set().union(*found), set(words))

    @main
    def test_a_reused_id_never_brings_back_a_chat(self):
        shared = [system(long_text(500)), user("Hello."), assistant("Yes?")]
        for start in (shared, shared, shared[:1], shared[:1], shared):
            for is_named in (False, True):
                word = f"chat-{own_word()}-word"
                how = {"session_id": self.hab.post("sessions").json["id"]} if is_named else {}
                request = self.ask([*start, user(word + say(word))], **how)
                self.assertEqual(self.words_in(request), {word})
                self.assertEqual("Yes?" in json.dumps(request), start is shared)
                if is_named:
                    self.hab.request("DELETE", f"/v1/sessions/{how['session_id']}")


class SeededCacheChecks:
    """For an agent that takes a history in its own roles, so that the cache can hold its blocks."""

    def test_replays_hit_the_cache(self):
        _, (_, *later) = self.replays()
        shares = [round(request["cached"] / request["size"], 2) for request in later]
        self.assertGreater(min(shares), 0.9, shares)


class MeterChecks:
    """The totals in the status are what the model has counted."""

    estimate_margin = 0.25  # by how much hab's estimate of a request may miss the model's count

    def totals(self):
        facts = self.hab.status()["agents"][self.name]
        return facts["input_tokens"], facts.get("cached_tokens", 0)

    @contextlib.contextmanager
    def assert_metered(self, margin=0.05, cached=True):
        """The status grows by the tokens of the requests that reach the model in this block."""
        before, model = self.totals(), rig.ModelLog()
        yield
        counted = [sum(request[key] for request in model.requests()) for key in ("size", "cached")]

        def misses():
            grown = [now - then for now, then in zip(self.totals(), before)]
            rows = list(zip(("input", "cached"), grown, counted))[: 1 + cached]
            return [row for row in rows if abs(row[1] - row[2]) > margin * counted[0]]

        with contextlib.suppress(AssertionError):  # A turn that was left is counted when it ends.
            eventually(lambda: cached or not misses())
        self.assertEqual(misses(), [], "Each row has hab's count, and then the model's.")

    def loop(self, ending):
        """Three rounds and an ending. Returns each answer."""
        prompt = "[[then]]".join([*(call("lookup", k=k) for k in "abc"), ending])
        messages = [system(long_text(20_000)), user(prompt)]
        answers = [self.hab.chat(messages, tools=TOOLS)]
        for _ in range(3):
            messages += results(answers[-1].message, lambda _: long_text(4000))
            answers.append(self.hab.chat(messages, tools=TOOLS))
        return answers

    @main
    def test_the_meter_counts_each_round(self):
        with self.assert_metered():
            self.assertEqual(self.loop(say("done"))[-1].text, "done")

    def test_the_meter_counts_a_failed_turn(self):
        with self.assert_metered():
            self.assertTrue(self.loop("[[fail 400]]")[-1].error)

    def test_the_meter_counts_a_second_try(self):
        with self.assert_metered():
            messages = [system(long_text(20_000)), user(say("not JSON"))]
            self.assertEqual(self.hab.chat(messages, response_format=JSON_OBJECT).status, 502)
            self.assertEqual(len(self.model.requests()), 2)

    def test_the_meter_counts_answers_that_were_cut_off(self):
        """The model reports no usage for these, so hab estimates it."""
        messages = [system(long_text(40_000)), user("[[drip 100000]]")]
        with self.subTest("stopped"), self.assert_metered(self.estimate_margin, cached=False):
            self.assertEqual(self.hab.chat(messages, stop="w2").text, "w0 w1 ")
        with (
            self.subTest("left"),
            self.assert_metered(self.estimate_margin, cached=False),
            self.hab.begin(messages, stream=True) as connection,
        ):
            self.assertEqual(connection.getresponse().status, 200)

    def test_each_reply_in_a_loop_has_its_cached_count(self):
        usages = [answer.json["usage"] for answer in self.loop(say("done"))]
        reported = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
        counted = [request["cached"] for request in self.model.requests()]
        self.assertGreater(counted[-1], 5000)
        self.assertEqual(reported[-1], counted[-1])
        # These agents report usage only after the results, so hab estimates a reply with calls.
        margin = 0.05 if self.name in ("opencode", "kilo", "goose", "kimi") else 0
        for told, true, usage in zip(reported, counted, usages, strict=True):
            self.assertAlmostEqual(told, true, delta=margin * usage["prompt_tokens"])


class CostChecks(CacheChecks, MeterChecks):
    """All of the above that hold on every agent."""
