"""Nothing is lost or left behind on each real agent, and one request's trouble stays its own."""

import contextlib
import json
import re
import stat
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rig
from context_checks import files_holding, image, planted, with_part
from served import SECRET, SLOW, call, main, own_word, result_block, say, serve, tool_loop

from test_hab import TOOLS, assistant, eventually, remove_tree, results, system, user

SMALL_WINDOW = 64_000
# A sentence that fits this tells the model that the directory it was given is not the user's.
DISOWNED = r"(?i)director(y|ies)[^.]*(ignore|never use|not the user)|not the user[^.]*director"
NOTICES = ("Retrying (attempt 2 of 5)", "[Retry 1/3] The server was busy.", "Info: all is well.")
REMINDER = "<system-reminder>\nThe list of tasks is empty.\n</system-reminder>"


def anyone_can_read(path, top):
    folders = [folder for folder in path.parents if top in folder.parents]
    is_reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)
    return is_reachable and path.stat().st_mode & stat.S_IROTH


class HistoryChecks:
    """The model gets the whole history, or the client gets an error."""

    small_model = ""  # a model with a small window, for an agent that has no setting for one

    def shrink_window(self, home):
        """Give the agent's model a small window, so that a short history fills it."""
        for path in map(home.joinpath, rig.AGENTS[self.name]["files"]):
            path.write_text(path.read_text().replace("200000", str(SMALL_WINDOW)))

    def assert_whole(self, words):
        request = json.dumps(self.last_request())
        self.assertEqual([word for word in words if word not in request], [], "These were lost.")

    def grow_a_loop(self, server, leap):
        """Add results of a 16th of the window, and from 70% of it on, results of `leap` 16ths."""
        model = f"{server.model}/{self.small_model}".rstrip("/")
        server.chat("hi", model=model)  # Some agents report their window only with an answer.
        words = [own_word(), own_word()]
        messages = [
            system(words[0]),
            user(words[1] + "[[then]]".join([call("lookup", k="a")] * 40)),
        ]
        answer = server.chat(messages, tools=TOOLS, model=model)
        window = server.request("GET", f"/v1/models/{model}").json["context_window"]
        size = 0
        while size < 1.1 * window:
            size = self.model.requests()[-1]["size"]
            tokens = window // 16 * (leap if size > 0.7 * window else 1)
            words += [own_word(), own_word()]
            data = f"{words[-2]} {'Some more text. ' * (tokens // 4)}{words[-1]}"
            messages += results(answer.message, lambda _, data=data: data)
            self.model = rig.ModelLog()
            answer = server.chat(messages, tools=TOOLS, model=model)
            if answer.error:
                self.assertEqual(answer.error["code"], "context_length_exceeded", answer.raw)
                self.assertGreater(size + tokens, 0.9 * window, "The listed window is too large.")
                return
            self.assert_whole(words)

    def test_a_growing_loop_is_whole_or_refused(self):
        home = self.new_home()
        self.shrink_window(home)
        with serve(self.name, env={"HOME": str(home)}) as server:
            for leap in (1, 3):
                with self.subTest(leap=leap):
                    self.grow_a_loop(server, leap)

    def test_private_directory_is_removed_while_a_tool_runs(self):
        words = [own_word() for _ in range(3)]
        messages = [system(words[0]), user(words[1]), assistant(words[2])]
        messages.append(user(call("lookup", k="a")))
        messages += results(self.hab.chat(messages, tools=TOOLS).message)
        for path in list(self.hab.private.glob("hab-*")):
            remove_tree(path)
        answer = self.hab.chat(messages, tools=TOOLS)
        if answer.error:  # A client asks again after a 502.
            self.assertEqual(answer.status, 502, answer.raw)
            answer = self.hab.chat(messages, tools=TOOLS)
        self.assertEqual(answer.status, 200, answer.raw)
        self.assert_whole(words)


class FallbackChecks:
    """A fallback holds only for the conversation that needed it."""

    def test_a_passing_error_does_not_bring_transcripts(self):
        with serve(self.name) as server:
            server.chat([user("hi"), assistant("Hello."), user("Go on.")])
            roles = {role for role, _ in self.last_seen()}
            for status in (400, 503):
                with self.subTest(status):
                    history = [user(own_word()), assistant("Hello.")]
                    server.chat([*history, user(say(own_word()) + f"[[once {status}]]")])
                    answer = server.chat([user(own_word()), assistant("Hello."), user("Go on.")])
                    self.assertEqual(answer.text, "ok")
                    self.assertEqual({role for role, _ in self.last_seen()}, roles)

    def test_a_401_does_not_bring_the_real_home(self):
        home = self.new_home({self.instructions: SECRET})
        with serve(self.name, env={"HOME": str(home)}) as server:
            self.assertEqual(server.chat("[[fail 401]]").status, 401)
            self.assertEqual(server.chat("hi").text, "ok")
        self.assertFalse(SECRET in self.model.text(), "The user's instructions reached the model.")


class LoginChecks:
    """For an agent in a private home. The checks renew `login` by rename, as such agents do.

    The file holds only a random word, and the agent reaches its model without it.
    """

    @contextlib.contextmanager
    def running(self, logged_in=True):
        """Yields the user's own file, and the agent's view of it in the private home."""
        files = dict.fromkeys(self.users_files, SECRET)
        if logged_in:
            files[self.login] = self.token("first")
        real = self.new_home(files) / self.login
        (settings,) = (Path(path).name for path in rig.AGENTS[self.name]["files"])
        with serve(self.name, env={"HOME": str(self.work / "home")}) as server:
            self.assertEqual(server.chat("hi").text, "ok")
            yield real, next(server.private.glob(f"hab-*/home/**/{settings}")).with_name(real.name)

    def token(self, word):
        return json.dumps({"note": word})

    def renew(self, path, word):
        path.with_suffix(".tmp").write_text(self.token(word))
        path.with_suffix(".tmp").replace(path)

    def await_word(self, word, path):
        """`word` is None for a file that must go."""

        def held():
            with contextlib.suppress(FileNotFoundError):
                return json.loads(path.read_text())["note"]

        with contextlib.suppress(AssertionError):  # The next line shows what the file holds.
            eventually(lambda: held() == word)
        self.assertEqual(held(), word, path)

    @main
    def test_the_users_new_login_beats_a_renewal(self):
        with self.running() as (real, private):
            self.renew(private, "renewed")
            self.await_word("renewed", real)
            real.write_text(self.token("someone else"))
            self.await_word("someone else", private)
        self.await_word("someone else", real)

    def test_a_logout_holds_after_a_renewal(self):
        with self.running() as (real, private):
            self.renew(private, "renewed")
            self.await_word("renewed", real)
            real.unlink()
            self.await_word(None, private)
        self.assertFalse(real.exists())

    def test_a_login_under_a_new_name_is_brought_home(self):
        with self.running(logged_in=False) as (real, private):
            self.renew(private, "new")
        self.assertEqual(real.exists() and real.read_text(), self.token("new"))


class DiskChecks:
    """After each way of ending, no file in HOME or in the temporary folder holds the chat."""

    @contextlib.contextmanager
    def in_mid_turn(self):
        """Yields a hab whose turn is under way, and a function that lists the chat's files."""
        home, (word, picture, words) = self.new_home(), planted()
        server = serve(self.name, env={"HOME": str(home)}).__enter__()
        self.addCleanup(remove_tree, server.home)
        self.addCleanup(server.process.wait)
        self.addCleanup(server.process.kill)
        prompt = f"{word}{call('lookup', k=word)}[[then]][[drip 100000]]"
        messages = [system(word), user(word), assistant(word), user(with_part(prompt, picture))]
        messages += results(server.chat(messages, tools=TOOLS).message, lambda _: word)
        with server.begin(messages, tools=TOOLS, stream=True) as connection:
            self.assertEqual(connection.getresponse().status, 200)
            yield server, lambda: files_holding(words, home, server.private)

    def assert_soon_empty(self, listing):
        with contextlib.suppress(AssertionError):  # The next line names the files.
            eventually(lambda: time.sleep(0.2) or not listing())
        self.assertEqual(listing(), [])

    def test_no_chat_is_left_after_a_stop_in_mid_turn(self):
        with self.in_mid_turn() as (server, left):
            with self.subTest("No other user can read the chat meanwhile."):
                paths = map(server.private.joinpath, left())
                shared = (path for path in paths if server.private in path.parents)
                self.assertEqual([p for p in shared if anyone_can_read(p, server.private)], [])
            server.ask_to_stop()
            self.assertEqual(server.process.wait(), 0)
        self.assertEqual(left(), [])

    def test_no_chat_is_left_after_a_kill(self):
        with self.in_mid_turn() as (server, left):
            server.process.kill()
        self.assert_soon_empty(left)

    def test_no_failed_result_is_left(self):
        home, word = self.new_home(), own_word()
        with serve(self.name, env={"HOME": str(home)}) as server:
            messages = [user(call("lookup", k="a"))]
            made = server.messages(messages).json["content"]
            messages += [assistant(made), user([result_block(made, word, is_error=True)])]
            self.assertIn(word, server.messages(messages).raw)
        self.assertEqual(files_holding([word.encode()], home), [])


class WordingChecks:
    """What the model is told, and what comes back from it."""

    def test_habs_directory_is_not_taken_for_the_users(self):
        self.assertEqual(self.hab.chat([system("Be terse."), user("hi")], tools=TOOLS).text, "ok")
        request = json.dumps(self.last_request())
        named = re.search(rf".{{80}}{re.escape(str(self.hab.private))}", request)
        self.assertTrue(not named or re.search(DISOWNED, request), named and named[0])

    def after_a_result(self, text):
        """Each (role, text) that the model has once Anthropic's [tool_result, text] is answered."""
        messages = [user(own_word() + call("lookup", k="a"))]
        made = self.hab.messages(messages).json["content"]
        content = [result_block(made, "found"), {"type": "text", "text": text}]
        answer = self.hab.messages([*messages, assistant(made), user(content)])
        self.assertEqual(answer.status, 200, answer.raw)
        return self.last_seen()

    @main
    def test_a_persons_words_after_a_result_are_a_users_message(self):
        words = f"Stop, and use the branch {own_word()}."
        self.assertEqual(
            [role for role, text in self.after_a_result(words) if words in text], ["user"]
        )

    def test_a_clients_reminder_after_a_result_costs_no_replay(self):
        self.assertIn("The list of tasks is empty.", str(self.after_a_result(REMINDER)))
        self.assertEqual(len(self.prompts()), 1)

    def test_a_results_image_in_a_users_message_costs_no_replay(self):
        """OpenCode, as a client, hands on a result's image in this way."""
        picture, messages = image(3), [user(call("lookup", k="a"))]
        messages += results(self.hab.chat(messages, tools=TOOLS).message)
        messages.append(user(with_part("Attached media from tool result:", picture)))
        self.assertEqual(self.hab.chat(messages, tools=TOOLS).status, 200)
        self.assertIn(
            picture["image_url"]["url"].partition(",")[2], json.dumps(self.last_request())
        )
        self.assertEqual(len(self.prompts()), 1)

    def test_invisible_characters_arrive_or_the_result_says_so(self):
        for character in "\u200c\u200b\ufeff":
            with self.subTest(ascii(character)):
                data = f"left{character}right"
                tool_loop(self.hab, call("lookup", k="a"), value=lambda _, data=data: data)
                pieces = self.last_seen()
                result = "".join(text for role, text in pieces if role.startswith("result"))
                self.assertRegex(result, f"{data}|(?i:invisible|U\\+{ord(character):04X})")

    def test_asterisks_that_no_mask_has_caused_are_written(self):
        banner = "/**********\n * Main\n **********/"
        prompt = call("lookup", k=banner) + "[[then]]" + call("other", k=banner)
        rounds, _ = tool_loop(self.hab, prompt, value=lambda _: "done")
        self.assertEqual(rounds, [[["lookup", {"k": banner}]], [["other", {"k": banner}]]])

    def test_a_think_tag_in_prose_is_kept_or_an_error(self):
        texts = ["Such models open with <think> and go on."]
        if self.name != "goose":  # Goose reports a closed pair just as it does a real thought.
            texts.append("Use <think>a</think> as a tag.")
        for text in texts:
            with self.subTest(text):
                answer = self.hab.chat(say(text))
                if answer.status != 502:
                    self.assertEqual(answer.text, text)

    @main
    def test_an_answer_may_look_like_a_notice(self):
        for text in NOTICES:
            with self.subTest(text):
                self.assertEqual(self.hab.chat(say(text)).text, text)

    @unittest.skipUnless(SLOW, "needs --slow")
    def test_a_slow_model_has_until_turn_timeout_secs(self):
        prompts = ["[[wait 320]][[say late]]", "[[gap 320]][[say late]]"]
        with serve(self.name) as server, ThreadPoolExecutor() as pool:
            server.timeout = 600
            answers = list(pool.map(server.chat, prompts))
        self.assertEqual([answer.error or answer.text for answer in answers], ["late", "late"])
        self.assertEqual(len(self.model.requests()), len(prompts))


class SlowArgumentsChecks:
    """For an agent that gives a sign while the arguments of a call arrive."""

    def test_arguments_that_are_streaming_are_not_silence(self):
        with serve(self.name, config={"turn_timeout_secs": 6}) as server:
            server.chat("hi")
            answer = server.chat("[[slow 10]]" + call("lookup", k="a" * 80), tools=TOOLS)
            self.assertEqual(answer.calls, [["lookup", {"k": "a" * 80}]])


class LossChecks(HistoryChecks, FallbackChecks, DiskChecks, WordingChecks):
    """All of the above that hold on every agent."""
