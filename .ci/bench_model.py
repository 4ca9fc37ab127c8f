"""A real small model, asked directly and through hab: are its answers as good, and free of tags?

The model is SmolLM2 1.7B Instruct by Hugging Face, run greedily by llama.cpp. The questions were
written by a model for this benchmark, and each depends on the system prompt or on the history.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rig

from test_hab import Client, Hab

PLACE = rig.ROOT / "llm"
REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PORT = 18950
AGENTS = ("opencode", "qwen", "copilot")
TAG = re.compile(r"</?[a-z][\w-]*[ >]")
SYSTEM = "You are a helpful assistant. Answer briefly."

# Each has a system prompt, the messages in turn, and the pattern of a right answer.
QUESTIONS = [
    ("You are Marlow, a ship's cook.", ["What is your name?"], "marlow"),
    ("The office opens at 7 and closes at 15.", ["When does the office close?"], r"\b(15|3)\b"),
    ("The wifi password is tangerine.", ["What is the wifi password?"], "tangerine"),
    ("Always answer in French.", ["Say good morning."], "bonjour|bon matin"),
    ("You sell only bicycles.", ["What do you sell?"], "bicycle|bike"),
    ("The user's dog is called Pixel.", ["What is my dog called?"], "pixel"),
    ("Today's soup is leek and potato.", ["Which soup is there today?"], "leek"),
    ("Tickets cost 12 euros each.", ["How much is one ticket?"], "12"),
    (SYSTEM, ["My locker is number 582.", "Noted.", "Which number is my locker?"], "582"),
    (SYSTEM, ["I live in Porto.", "That is a fine city.", "Where do I live?"], "porto"),
    (SYSTEM, ["Pick a fruit.", "Mango.", "Which fruit did you pick?"], "mango"),
    (SYSTEM, ["Name a colour.", "Violet.", "Repeat your last answer."], "violet"),
    (SYSTEM, ["My car is red.", "Noted.", "It is now blue.", "Noted.", "Its colour?"], "blue"),
    (SYSTEM, ["Let x be 9.", "x is 9.", "What is x plus 1?"], "10"),
    (SYSTEM, ["Translate: cat", "Katze", "Translate: house", "Haus", "Translate: dog"], "hund"),
    (SYSTEM, ["I play the oboe.", "Nice.", "I am 40.", "Noted.", "What do I play?"], "oboe"),
    (SYSTEM, ["Suggest a name for a boat.", "Seagull.", "What name did you suggest?"], "seagull"),
    (SYSTEM, ["The meeting is on Tuesday.", "Understood.", "Which day is the meeting?"], "tuesday"),
    ("You are Iris, a librarian.", ["Hello.", "Hello!", "Who are you?"], "iris"),
    ("The shop is in Leeds.", ["I want tea.", "We have tea.", "Which city are you in?"], "leeds"),
]


def install():
    """Outside the rig, because it downloads 3.4 GB."""
    if not (PLACE / "model.gguf").exists():
        conda = ["micromamba", "create", "-qy", "-p", PLACE, "-c", "conda-forge"]
        subprocess.run([*conda, "llama.cpp=*=cpu*"], check=True)
        uv = [rig.ROOT / "node/bin/uv", "run", "-q", "--no-project", "--python", sys.executable]
        convert = [rig.HERE / "to_gguf.py", REPOSITORY, PLACE / "model.gguf"]
        subprocess.run([*uv, "--with", "gguf,huggingface_hub<1,numpy", *convert], check=True)


def score(name, client):
    right = tagged = 0
    for system, texts, pattern in QUESTIONS:
        messages = [{"role": "system", "content": system}]
        messages += [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
        ]
        answer = client.chat(messages)
        text = "" if answer.error else answer.text
        right += bool(re.search(pattern, text, re.IGNORECASE))
        tagged += bool(TAG.search(text))
        print(f"  {name}: {answer.error or text!r:.150}", file=sys.stderr, flush=True)
    print(f"{name:12}{right:3} of {len(QUESTIONS)} right, {tagged} with a tag", flush=True)


def run():
    direct = Client()
    direct.port = PORT
    direct.timeout = 3600

    def is_up():
        with contextlib.suppress(OSError):
            return direct.request("GET", "/health").status == 200

    options = f"--port {PORT} -c 8192 -np 1 --temp 0 -n 48".split()
    argv = [PLACE / "bin/llama-server", "-m", PLACE / "model.gguf", *options]
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(argv, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            while not is_up():
                assert server.poll() is None, "llama-server has ended"
                time.sleep(1)
            score("directly", direct)
            rig.MODEL_URL = f"http://127.0.0.1:{PORT}"
            rig.furnish(Path(home))
            for name in os.environ.get("AGENTS", "").split() or AGENTS:
                config = {"agents": {name: {}}, "turn_timeout_secs": direct.timeout}
                with Hab(config, env={"HOME": home}) as hab:
                    hab.model = f"acp/{name}"
                    hab.timeout = direct.timeout
                    score(name, hab)
        finally:
            server.terminate()
