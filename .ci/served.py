"""What the checks of interop.py share: the scripted model's directives, and a running hab."""

import json
import sys
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import rig

from test_hab import TOOLS, Hab, results, user

SLOW = "--slow" in sys.argv
SIX = ("copilot", "opencode", "claude", "gemini", "codex", "qwen")
NINE = (*SIX, "kilo", "kimi", "goose")
SECRET = "the-secret-in-the-file"


def say(text):
    return f"[[say {quote(text)}]]"


def call(name, verb="call", /, **arguments):
    pairs = " ".join(f"{key}={quote(json.dumps(value))}" for key, value in arguments.items())
    return f"[[{verb} {name} {pairs}]]"


def serve(*names, **options):
    server = Hab({"agents": {name: {} for name in names}, **options.pop("config", {})}, **options)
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


class Served(unittest.TestCase):
    """Tests that share one hab, whose -v log shows the ACP traffic."""

    names = ()

    @classmethod
    def setUpClass(cls):
        cls.hab = cls.enterClassContext(serve(*cls.names, flags=["-v"]))
        cls.hab.request("GET", "/v1/models")

    def setUp(self):
        self.model = rig.ModelLog()
        self.work = Path(self.enterContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.logged = len(self.whole_log())

    def whole_log(self):
        """A thread writes the log, so it is whole only up to a request that it shows."""
        self.hab.await_log(self.hab.request("GET", "/health").headers["x-request-id"])
        return self.hab.log()

    def prompts(self):
        lines = self.whole_log()[self.logged :].splitlines()
        return [line for line in lines if '"method":"session/prompt"' in line]


def force(name, **arguments):
    return call(name, "force", **arguments)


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
