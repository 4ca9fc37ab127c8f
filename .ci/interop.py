"""hab against the real agents and the real clients. Each class of checks gets a rig (see rig.py).

    python3 .ci/interop.py                       all but the slowest checks on Copilot, Claude and
                                                 the clients, and the main ones on most other agents
    python3 .ci/interop.py --all                 all checks on all agents
    python3 .ci/interop.py -k Qwen               all checks on one agent
    python3 .ci/interop.py -k Qwen.test_pdfs     one check on one agent
    python3 .ci/interop.py -k test_pdfs          one check on each agent
    python3 .ci/interop.py -k Qwen --with qwen@latest

The last line counts the checks. Where the rig cannot run, this says why and exits with status 77.
"""

import argparse
import collections
import fnmatch
import importlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import rig

CANNOT_RUN = 77
PYTHON = rig.ROOT / "sdk/bin/python"  # The checks import the clients' SDKs.
MODULES = (
    "agent_checks",
    "client_checks",
    "doctor_checks",
    "page_checks",
    "run_checks",
    "sdk_checks",
)
# These classes take longest, so they start first and the short ones fill the gaps.
LONGEST = (
    "Claude",
    "CodingClients",
    "Clients",
    "Copilot",
    "OpenCode",
    "Kilo",
    "Doctor",
    "Run",
    "Serving",
)
PRINTING = threading.Lock()


def read_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("-k", action="append", default=[], help="a class, or a part of CLASS.CHECK; * is any text")
    add("--all", action="store_true", help="make all checks on all agents")
    add("--main", action="store_true", help="with -k, take only the checks of a default run")
    add("--slow", action="store_true", help="do not skip the checks that wait for minutes")
    add("--list", action="store_true", help="only print the names of the checks")
    add("--with", action="append", default=[], dest="choices", help="AGENT@VERSION; see rig.py")
    # A rig mostly waits, but with more than this many the checks that watch the clock can fail.
    add("-j", type=int, default=os.cpu_count() + 1, help="how many rigs run at once")
    return parser.parse_args()


def classes():
    """Each class of checks that is not merely a base of others."""
    sys.path.append(str(rig.HERE.parent))
    for module in map(importlib.import_module, MODULES):
        for value in vars(module).values():
            is_case = isinstance(value, type) and issubclass(value, unittest.TestCase)
            if is_case and value.__module__ == module.__name__ and getattr(value, "name", True):
                yield value


def select(options):
    """The names of the checks to make, for each class that has any."""
    cases = {case.__name__: case for case in classes()}
    words = [f"{word}." if word in cases else word for word in options.k or [""]]
    patterns = ["*" * (word.partition(".")[0] not in cases) + f"{word}*" for word in words]
    everything = options.all or (bool(options.k) and not options.main)
    chosen = {}
    for title in dict.fromkeys([*LONGEST, *cases]):
        case = cases[title]
        for name in unittest.defaultTestLoader.getTestCaseNames(case):
            is_named = any(fnmatch.fnmatchcase(f"{title}.{name}", each) for each in patterns)
            if is_named and case.runs(getattr(case, name), everything):
                chosen.setdefault(case, []).append(f"{case.__module__}.{title}.{name}")
    return chosen


def count(report, status):
    """The counts in unittest's report. A class that failed outside its checks counts as one."""
    ran = int(dict(re.findall(r"(?m)^(Ran) (\d+) test", report)).get("Ran", 0))
    skipped = sum(map(int, re.findall(r"(?m)^(?:OK|FAILED) \(.*skipped=(\d+)", report)))
    bad = set(re.findall(r"(?m)^(?:FAIL|ERROR): (\w+) \(", report))
    passed = ran - skipped - sum(name.startswith("test") for name in bad)
    return collections.Counter(passed=passed, failed=len(bad) or int(status != 0), skipped=skipped)


def run_class(case, names, choices):
    """Run those checks in a rig, and print the report in one piece."""
    began = time.monotonic()
    command = [PYTHON, "-m", "unittest", "-v", *names]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdout": output, "stderr": output, "cwd": rig.HERE}
        try:
            rig.install_agents(case.rigged)
        except subprocess.CalledProcessError as error:
            status = error.returncode
            print(error, file=output)
        else:
            status = rig.run_installed(command, [*case.rigged, *choices], **streams)
        output.seek(0)
        report = output.read()
    with PRINTING:
        print(f"== {case.__name__}, {time.monotonic() - began:.0f} s\n{report}", flush=True)
    return count(report, status)


def run(options):
    chosen = select(options)
    if not chosen:
        sys.exit("No check has such a name; --list --all prints them.")
    if options.list:
        print(*(name.partition(".")[2] for names in chosen.values() for name in names), sep="\n")
        return 0
    if options.slow:
        os.environ["RIG_SLOW"] = "1"
    with ThreadPoolExecutor(options.j) as pool:
        counts = list(pool.map(lambda pair: run_class(*pair, options.choices), chosen.items()))
    for case, each in zip(chosen, counts):
        if each["failed"]:
            print(f"FAILED: {each['failed']} in {case.__name__}")
    total = sum(counts, collections.Counter())
    skipped = f", {total['skipped']} skipped" if total["skipped"] else ""
    print(f"{total['passed']} passed, {total['failed']} failed{skipped}")
    return int(total["failed"] > 0)


if __name__ == "__main__":
    options = read_options()
    if sys.executable == str(PYTHON):
        sys.exit(run(options))
    if obstacle := rig.obstacle():
        print(f"The real agents cannot run here: {obstacle}")
        sys.exit(CANNOT_RUN)
    rig.install(options.choices)
    os.execv(PYTHON, [PYTHON, __file__, *sys.argv[1:]])
