"""A headless Chromium, driven through its DevTools protocol."""

import itertools
import json
import subprocess
import urllib.request
from pathlib import Path

from client_checks import browse
from websockets.sync.client import connect

from test_hab import eventually


class Browser:
    """One tab, which lives as long as the test. `errors` lists what its console has shown."""

    def __init__(self, test):
        argv = browse(test, "about:blank", "--remote-debugging-port=0")
        process = test.enterContext(subprocess.Popen(argv, stderr=subprocess.DEVNULL))
        test.addCleanup(process.terminate)
        (profile,) = (word.partition("=")[2] for word in argv if "--user-data-dir" in word)
        ports = Path(profile, "DevToolsActivePort")
        port = eventually(lambda: ports.exists() and ports.read_text().split())[0]

        def tabs():
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/json") as listing:
                return [tab for tab in json.load(listing) if tab["type"] == "page"]

        url = eventually(tabs)[0]["webSocketDebuggerUrl"]
        self.socket = test.enterContext(connect(url, max_size=None))
        self.ids, self.errors = itertools.count(), []
        for domain in ("Runtime", "Log"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)
        clipboard = ["clipboardReadWrite", "clipboardSanitizedWrite"]
        self.send("Browser.grantPermissions", permissions=clipboard)

    def send(self, method, **params):
        number = next(self.ids)
        self.socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self.socket.recv(120))).get("id") != number:
            if message.get("method") in ("Log.entryAdded", "Runtime.exceptionThrown"):
                self.errors.append(message["params"])
        return message["result"]

    def evaluate(self, expression):
        how = {"returnByValue": True, "awaitPromise": True, "userGesture": True}
        answer = self.send("Runtime.evaluate", expression=expression, **how)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, url):
        self.send("Page.navigate", url=url)
        eventually(lambda: self.evaluate("document.readyState == 'complete' && document.title"))

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).innerText")

    def wait_for(self, selector, words):
        eventually(lambda: words in self.text(selector))
