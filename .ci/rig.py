"""Real ACP agents and real clients on a scripted model, with no account and no network.

    rig.py [--with CHOICE]... COMMAND...    install what is missing, then run COMMAND inside the rig

A CHOICE is AGENT@VERSION or AGENT@latest for another release than the pinned one, which is
installed in a folder of its own, or AGENT+DIALECT for one of the agent's `dialects`.

Inside, the agents of agents.json are on PATH, a fresh HOME points them at model.py, and loopback
is the only network. $RIG_LOG lists what reached the model. Each rig has its own network, home
and processes, so several can run at once. The rig needs Linux, root and micromamba. Everything is
installed under $RIG_DIR (by default ~/.cache/hab-rig).

In agents.json, `package` is one or more npm packages, or PyPI packages if the entry names a
`python` version. `bin` is the folder of the agent's program, if npm does not link it. `files` go in
HOME, each given as text or as a JSON object. A dialect's `env` and `files` are laid over the
agent's own, and null removes a file.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = Path(os.environ.get("RIG_DIR") or Path.home() / ".cache/hab-rig")
PASSED_ON = ("AGENTS", "HAB_INSTALLED", "RIG_SLOW")  # the variables that reach the inside


def chosen_agents(choices):
    """The entries of agents.json with those choices applied, each with the name of its `folder`."""
    agents = json.loads((HERE / "agents.json").read_text())
    for name, agent in agents.items():
        agent["folder"] = name
    for choice in choices:
        name, sign, value = re.fullmatch(r"(\w+)([@+])(\S+)", choice).groups()
        agent = agents[name]
        if sign == "+":
            for key, more in agent["dialects"][value].items():
                agent[key] = {k: v for k, v in {**agent[key], **more}.items() if v is not None}
            continue
        first, *others = agent["package"].split()
        if "python" in agent:
            first = first.partition("==")[0] + f"=={value}" * (value != "latest")
        else:
            first = f"{first.rpartition('@')[0]}@{value}"
        agent.update(folder=choice, package=" ".join([first, *others]))
    return agents


AGENTS = chosen_agents(os.environ.get("RIG_WITH", "").split())
NPM = {
    "acp2api": "acp2api@1.16.1",
    "continue": "@continuedev/cli@1.5.47",
    "aisdk": "ai@7.1.21 @ai-sdk/openai@4.0.145 zod@4.6.7",
}
PIP = {
    "hermes": "hermes-agent==0.19.0",
    "aider": "aider-chat==0.86.2",
    "interpreter": "open-interpreter==0.4.3 setuptools<80",
    "sdk": "openai==3.77.0 anthropic==2.25.0 langchain==1.7.1 langchain-openai==1.8.11 "
    "openai-agents==0.30.0 litellm==1.115.1 jsonschema==4.26.0 openresponses-types==2.4.0",
}
CLIENT_PYTHON = "3.11"  # the newest that every client supports
MODEL_URL = "http://127.0.0.1:18900"
ISOLATE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def obstacle():
    """Why the rig cannot run on this machine, or ""."""
    for program in ("unshare", "ip", "micromamba"):
        if not shutil.which(program):
            return f"{program} is not installed"
    tried = subprocess.run([*ISOLATE, "true"], capture_output=True, text=True)
    return f"the network cannot be isolated ({tried.stderr.strip()})" if tried.returncode else ""


def call(*argv, cwd=None):
    env = {**os.environ, "PATH": f"{ROOT}/node/bin:{os.environ['PATH']}"}
    subprocess.run([str(word) for word in argv], check=True, env=env, cwd=cwd)


def conda(name, *packages):
    if not (ROOT / name / "bin").exists():
        call("micromamba", "create", "-qy", "-p", ROOT / name, "-c", "conda-forge", *packages)


def install_folder(folder, packages, python=None):
    """Install npm packages, or PyPI packages for that Python, unless the folder holds them."""
    place = ROOT / folder
    mark, version = place / "installed", folder.partition("@")[2]
    if mark.exists() and version != "latest" and (version or mark.read_text() == packages):
        return
    if python:
        base = "python" if python == CLIENT_PYTHON else f"python{python}"
        conda(base, f"python={python}")
        call("uv", "venv", "-q", "--clear", "--python", ROOT / base / "bin/python", place)
        target = ["--compile-bytecode", "--python", place / "bin/python"]
        call("uv", "pip", "install", "-q", *target, *packages.split())
    else:
        place.mkdir(exist_ok=True)
        quietly = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
        call("npm", "install", "--prefix", place, *quietly, *packages.split())
    if folder.partition("@")[0] == "opencode":
        # OpenCode's install script only links the binary that npm has fetched.
        call(*ISOLATE, "node", "postinstall.mjs", cwd=place / "node_modules/opencode-ai")
    mark.write_text(packages)


def install_agents(choices):
    for agent in chosen_agents(choices).values():
        install_folder(agent["folder"], agent["package"], agent.get("python"))


def install(choices=()):
    conda("node", "nodejs>=22", "uv")
    install_agents(choices)
    for folder, packages in NPM.items():
        install_folder(folder, packages)
    for folder, packages in PIP.items():
        install_folder(folder, packages, CLIENT_PYTHON)


def furnish(home, agents=AGENTS):
    """Give a HOME the files that log each agent in to the scripted model."""
    # Copilot unpacks 235 MB into its cache on its first start, and runs the newest version there.
    unpacked = ROOT / "cache" / agents["copilot"]["folder"]
    unpacked.mkdir(parents=True, exist_ok=True)
    (home / ".cache").mkdir()
    (home / ".cache/copilot").symlink_to(unpacked)
    for agent in agents.values():
        for path, content in agent["files"].items():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            (home / path).write_text(text.replace("{URL}", MODEL_URL))


def run_installed(command, choices=(), **streams):
    """Run a command in a new rig, and return its exit status."""
    agents = chosen_agents(choices)
    path = [
        ROOT / "node/bin",
        Path(sys.executable).parent,
        "/usr/local/bin:/usr/bin:/bin:/usr/sbin",
    ]
    path += [ROOT / a["folder"] / a.get("bin", "node_modules/.bin") for a in agents.values()]
    path += [ROOT / folder / "node_modules/.bin" for folder in NPM]
    with tempfile.TemporaryDirectory(prefix="rig-home-") as home:
        furnish(Path(home), agents)
        env = {"HOME": home, "LANG": "C.UTF-8", "TERM": "dumb", "PATH": ":".join(map(str, path))}
        env.update(RIG_DIR=str(ROOT), RIG_LOG=f"{home}/model.jsonl", RIG_WITH=" ".join(choices))
        env.update(PYTHONPATH=str(HERE.parent))
        env.update({key: os.environ[key] for key in PASSED_ON if key in os.environ})
        for agent in agents.values():
            env.update({k: v.replace("{URL}", MODEL_URL) for k, v in agent["env"].items()})
        reaper = ["sh", "-c", '"$@"; exit $?', "sh"]  # Process 1 must collect orphans.
        argv = [*ISOLATE, *reaper, sys.executable, __file__, *command]
        return subprocess.call(argv, env=env, **streams)


def run(words):
    choices = []
    while words[0] == "--with":
        _, choice, *words = words
        choices.append(choice)
    install(choices)
    return run_installed(words, choices)


def run_inside(command):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    log, port = os.environ["RIG_LOG"], MODEL_URL.rpartition(":")[2]
    Path(log).touch()
    subprocess.Popen([sys.executable, HERE / "model.py", port, log], stderr=subprocess.DEVNULL)
    for _ in range(500):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", int(port))) == 0:
                return subprocess.call(command)
        time.sleep(0.01)
    sys.exit("rig: the scripted model did not start")


def inside():
    return "RIG_LOG" in os.environ


class ModelLog:
    """The requests that reach the scripted model from now on."""

    def __init__(self):
        self.path = Path(os.environ["RIG_LOG"])
        self.start = self.path.stat().st_size

    def requests(self):
        with self.path.open("rb") as file:
            file.seek(self.start)
            entries = [json.loads(line) for line in file if line.endswith(b"\n")]
        return [entry for entry in entries if "count" not in entry["path"].lower()]

    def size(self):
        bodies = (entry["body"] for entry in self.requests())
        return sum(len(json.dumps(body, separators=(",", ":"))) for body in bodies)

    def text(self):
        return json.dumps(self.requests())


if __name__ == "__main__":
    sys.exit((run_inside if inside() else run)(sys.argv[1:]) if sys.argv[1:] else __doc__)
