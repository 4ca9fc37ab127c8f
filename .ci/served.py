"""What the checks of interop.py share: the scripted model's directives, and a running hab."""

import json
import os
import tempfile
import threading
import unittest
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import rig
from wire import seen

from test_hab import TOOLS, Hab, eventually, results, user

SLOW = "RIG_SLOW" in os.environ
SIX = ("copilot", "opencode", "claude", "gemini", "codex", "qwen")
NINE = (*SIX, "kilo", "kimi", "goose")
SECRET = "the-secret-in-the-file"


def say(text):
    return f"[[say {quote(text)}]]"


def call(name, verb="call", /, **arguments):
    pairs = " ".join(f"{key}={quote(json.dumps(value))}" for key, value in arguments.items())
    return f"[[{verb} {name} {pairs}]]"


def force(name, **arguments):
    return call(name, "force", **arguments)


def own_word():
    """A word for one check alone. The model fails or breaks only a script's first attempt."""
    return uuid.uuid4().hex[:12]


def result_block(content, text, **more):
    """Anthropic's result for the call that ends an assistant's content."""
    return {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": text, **more}


class RiggedHab(Hab):
    """The habs of one rig share their verdicts, so that each agent is checked once."""

    def __init__(self, *arguments, shares_verdicts=True, **options):
        super().__init__(*arguments, **options)
        self.state = self.home / "state/hab"
        self.state.mkdir(parents=True)
        if shares_verdicts:
            shared = Path.home() / ".local/state/hab/cache"
            shared.mkdir(parents=True, exist_ok=True)
            (self.state / "cache").symlink_to(shared)

    def messages(self, messages, **more):
        """Ask in Anthropic's dialect, with the tool `lookup` on offer."""
        tools = [{"name": "lookup", "input_schema": TOOLS[0]["function"]["parameters"]}]
        return self.post("messages", **{"max_tokens": 4000, **more}, messages=messages, tools=tools)


def serve(*names, **options):
    """doctor_checks.py proves the pinned releases, so hab checks only other releases here."""
    agents = {name: {"check": "@" in rig.AGENTS[name]["folder"]} for name in names}
    server = RiggedHab({"agents": agents, **options.pop("config", {})}, **options)
    server.model, server.timeout = f"acp/{names[0]}", 180
    return server


def tool_loop(server, prompt, tools=TOOLS, **how):
    """Answer calls until the model stops. Returns each round's calls, and the last text."""
    messages, rounds = [user(prompt)], []
    while True:
        answer = server.chat(messages, tools=tools, stream=True)
        if not answer.calls:
            return rounds, answer.text
        rounds.append(answer.calls)
        assert len(rounds) < 9, rounds
        messages += results(answer.message, **how)


def main(check):
    """Mark a check that a default run makes on every agent, and that other dialects take too."""
    check.is_main = True
    return check


def per_dialect(check):
    """Mark a check that --all makes on each other dialect too."""
    check.is_per_dialect = True
    return check


def only_in_all(check):
    """Mark a slow check that a default run leaves out."""
    check.is_only_in_all = True
    return check


def is_main(check):
    return getattr(check, "is_main", False)


class Check(unittest.TestCase):
    """A class of checks, which interop.py runs in a rig of its own."""

    rigged = ()  # the rig's choices for this class, as `rig.py --with` takes them

    @classmethod
    def runs(cls, check, everything):
        """Whether a run takes that method. `everything` is false in a default run."""
        return everything or not hasattr(check, "is_only_in_all")


class Served(Check):
    """Checks that share one hab, whose -v log shows the ACP traffic."""

    name, others = "", ()  # the agent that is the default model, and the others that are served

    @classmethod
    def setUpClass(cls):
        cls.hab = cls.enterClassContext(serve(cls.name, *cls.others, flags=["-v"]))
        cls.hab.request("GET", "/v1/models")

    def setUp(self):
        self.model = rig.ModelLog()
        self.work = Path(self.enterContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.logged = (self.hab.home / "stderr").stat().st_size
        self.logged += len(self.new_log().encode())

    def new_log(self):
        """hab's log since this check began.

        A thread writes the log, so the log is whole only up to a request that it shows.
        """
        mark = self.hab.request("GET", "/health").headers["x-request-id"]

        def up_to_mark():
            with (self.hab.home / "stderr").open("rb") as log:
                log.seek(self.logged)
                text = log.read().decode(errors="replace")
            return mark in text and text

        return eventually(up_to_mark)

    def prompts(self):
        return [line for line in self.new_log().splitlines() if '"method":"session/prompt"' in line]

    def new_home(self, files=()):
        """A HOME for a further hab: the rig's settings, and those files with their texts."""
        home = self.work / "home"
        home.mkdir()
        rig.furnish(home)
        for name, text in dict(files).items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
        return home

    def last_seen(self):
        return seen(self.model.requests()[-1])

    def last_request(self):
        return self.model.requests()[-1]["body"]


class Pages:
    """Serves one page on loopback, and lists the paths that were asked for."""

    def __init__(self, html):
        hits = self.hits = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                hits.append(unquote(self.path))
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                self.end_headers()
                self.wfile.write(html.encode())

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()
