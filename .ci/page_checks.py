"""The status page in Chromium, and its settings in the real clients."""

import html
import os
import re
import subprocess

import client_checks as clients
import rig
from browser import Browser
from served import Check, call, is_main, main, say, serve

from test_hab import TOOLS, results, user


@clients.needs_chromium
class Page(Check):
    @classmethod
    def runs(cls, check, everything):
        return everything or is_main(check)

    def check_live_page(self, server, url):
        browser = Browser(self)
        browser.open(url)
        browser.wait_for("#recent", "None yet")
        browser.evaluate("getSelection().selectAllChildren(document.querySelector('pre'))")
        box = browser.text("pre")
        messages = [user(call("lookup", k="a"))]
        messages += results(server.chat(messages, tools=TOOLS).message)
        browser.wait_for("#under", "waiting for a tool's result")
        self.assertEqual(server.chat(messages, tools=TOOLS).text, "RESULT A")
        browser.wait_for("#under", "Nothing")
        self.assertEqual(browser.text("#recent").count("200 acp/copilot"), 2)
        self.assertEqual(browser.evaluate("getSelection().toString()").strip(), box)
        browser.evaluate("getSelection().empty(); document.querySelector('button').click()")
        browser.wait_for("button", "Copied")
        self.assertEqual(browser.evaluate("navigator.clipboard.readText()"), box)
        self.assertIn(f"base_url: {server.url}/v1", box)
        return browser

    @main
    def test_it_follows_a_turn_and_keeps_a_selection(self):
        with serve("copilot") as server:
            browser = self.check_live_page(server, server.url)
            self.assertEqual(browser.errors, [])
        browser.wait_for("body", "hab does not answer")

    def test_it_works_with_a_key_and_does_not_show_it(self):
        with serve("copilot", config={"api_key": "the-key"}) as server:
            browser = self.check_live_page(server, server.url.replace("//", "//me:the-key@"))
            self.assertEqual(browser.errors, [])
            self.assertNotIn("the-key", browser.text("body"))

    def paste(self, server, client, *words):
        """Follow the captions of that client's boxes in an empty HOME. Returns its output."""
        pattern = rf"(?s)>{client}</b> <span[^>]*>In ([^<]*):</span>.*?<pre[^>]*>(.*?)</pre>"
        home, command = clients.folder_for(self), client
        for place, box in re.findall(pattern, server.request("GET", "/").raw):
            if place == "a shell":
                command = html.unescape(box)
            else:
                file = home / place.removeprefix("~/")
                file.parent.mkdir(exist_ok=True)
                file.write_text(html.unescape(box))
        env = {"HOME": home, "PATH": f"{rig.ROOT / client}/bin:{os.environ['PATH']}"}
        how = {"env": {**env, **clients.OFFLINE}, "cwd": self.work, "timeout": 240, "text": True}
        argv = ["sh", "-c", f'{command} "$@"', "sh", *words]
        done = subprocess.run(argv, input="", capture_output=True, **how)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def test_its_boxes_work_in_hermes_and_aider(self):
        self.work = clients.folder_for(self)
        (self.work / "a.py").write_text("x = 1\n")
        with serve("copilot") as server:
            output = self.paste(server, "hermes", "chat", "-Q", "-q", clients.HERMES_WORK)
            self.assertIn("copied-42", output)
            words = [*clients.AIDER_FLAGS, "--message", say(clients.AIDER_EDIT), "a.py"]
            self.assertNotIn("Warning", self.paste(server, "aider", *words))
        self.assertEqual((self.work / "a.py").read_text(), "x = 2\n")
