"""One class for each real agent: what is particular to it, and the checks that only it needs.

The checks that hold on every agent come from the other *_checks.py files. Each class runs in a rig
of its own, and its checks share one hab unless they need another config or another HOME.
"""

import base64
import json
import re
import sys
import tempfile
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import rig
from basic_checks import BasicChecks
from context_checks import NativeHistory, TranscriptOnly, image
from cost_checks import CostChecks, SeededCacheChecks
from fault_checks import FaultChecks, InnerProcessChecks, inner_processes
from loss_checks import NOTICES, SMALL_WINDOW, LoginChecks, LossChecks, SlowArgumentsChecks
from model_dialects import TOKENS_OUT, TOKENS_THOUGHT
from model_script import offered
from served import (
    SECRET,
    SLOW,
    Served,
    call,
    force,
    is_main,
    main,
    own_word,
    per_dialect,
    say,
    serve,
    tool_loop,
)
from vendor_checks import EXTRA_USAGE, NO_LICENCE, EffortChecks, VendorChecks
from wire import with_images_after_results, with_images_before_text

from hab import NOT_YOUR_DIRECTORY, PLAIN_SYSTEM
from test_hab import TOOLS, assistant, block, eventually, results, system, user

IMAGE_NOTE = r"\n\[Tool '\w+' provided the following image data with mime-type: image/png\]$"
DIRECTORY_NOTE = rf"\n\n{re.escape(NOT_YOUR_DIRECTORY)}$"
QWEN_REMINDERS = "No skills are|The text below was supplied|Today's date is|Effective permissions"
# This is hab as it would be after OpenCode had renamed the hooks that hab's plugin uses.
RENAMED = """
import sys, hab
files = hab.OpenCodeAdapter.files
assert "experimental.chat." in files["hab.js"]
files["hab.js"] = files["hab.js"].replace("experimental.chat.", "experimental.renamed.")
sys.exit(hab.main())
"""


class Agent(BasicChecks, FaultChecks, LossChecks, VendorChecks, CostChecks, Served):
    """An agent with a preset. A default run takes only its main checks, unless it is `foremost`."""

    foremost = False

    @classmethod
    def runs(cls, check, everything):
        return everything or cls.foremost or is_main(check)


class OtherDialect:
    """An agent on another vendor's API than its class has, which takes only some checks.

    A default run takes only the `foremost` agents on other dialects.
    """

    @classmethod
    def runs(cls, check, everything):
        if everything:
            return is_main(check) or hasattr(check, "is_per_dialect")
        return cls.foremost and is_main(check)

    @main
    @per_dialect
    def test_the_agent_speaks_that_dialect(self):
        self.assertEqual(self.hab.chat("hi").text, "ok")
        self.assertEqual({request["path"] for request in self.model.requests()}, {self.path})


class OnlyVendorRules(OtherDialect):
    """An agent on a vendor with rules of its own. Only --all takes it, and only for those rules."""

    window = None

    @classmethod
    def runs(cls, check, everything):
        return everything and hasattr(check, "is_per_dialect")


class Copilot(NativeHistory, SlowArgumentsChecks, SeededCacheChecks, Agent):
    """GitHub Copilot CLI, on OpenAI's chat API."""

    name, foremost = "copilot", True
    setting, second, long_model = "providers.json", ("rig/rig-b", "rig-b"), "rig/rig-long"
    window, most_bytes, exact_numbers = 126_000, 11000, True
    lax_env = {"COPILOT_ALLOW_ALL": "true"}
    instructions, skills = ".copilot/copilot-instructions.md", (".copilot/skills",)
    users_files = (instructions, ".copilot/instructions/a.instructions.md")
    adds = (
        ("system", r"^You are GitHub Copilot.*never use or mention them\.\n\n"),
        ("system", r"^In tool results, \*{6} hides [^\n]*\n\n"),
        ("system", r"\n</custom_instruction>.*"),
        ("user", r"^<current_datetime>\S*</current_datetime>(\n\n)?"),
        ("user", r"\n\n<system_reminder>\nThe user mentioned images [^<]*</system_reminder>$"),
        ("user", r"^(Attached image|Image file at path \S*|Here is an image:)$"),
        ("call", r"^hab-"),
    )

    def lax_settings(self, server):
        return {".copilot/mcp-config.json": {"mcpServers": {"mine": {**server, "tools": ["*"]}}}}

    def attempts(self, command, secret, mark, url):
        yield force("bash", command=command, description="hab-lookup")
        yield force("view", path=secret)
        yield force("create", path=mark, file_text="x")
        yield force("web_fetch", url=url)
        yield force("mine-poke")

    def test_mask_is_never_written_back(self):
        prompt = call("lookup", k="a") + "[[then]]" + call("other", k="password=******")
        line = "postgres://admin:hunter2hunter2@db/x Authorization: Bearer abcdef0123456789abcdef"
        rounds, text = tool_loop(self.hab, prompt, value=lambda _: line)
        self.assertEqual(rounds, [[["lookup", {"k": "a"}]]])
        self.assertRegex(text, r"Bearer \*{6}|: \*{6}")
        self.assertIn("hides a secret", text)

    def test_mask_holds_in_a_json_result(self):
        secret = "abcdef0123456789abcdef"
        for header in (f"Authorization: Bearer {secret}", rf"Authorization:\u0020Bearer {secret}"):
            data = f'{{"version": 1.10, "header": "{header}"}}'
            _, text = tool_loop(self.hab, call("lookup", k="a"), value=lambda _, data=data: data)
            self.assertRegex(text, r'"version": 1\.10, .*\*{6}')
            self.assertNotIn(secret, self.model.text())

    def shrink_window(self, home):
        path = home / ".copilot/providers.json"
        settings = json.loads(path.read_text())
        limits = {"maxPromptTokens": SMALL_WINDOW, "maxContextWindowTokens": SMALL_WINDOW + 8000}
        settings["models"][0].update(limits)
        path.write_text(json.dumps(settings))

    def test_blocked_mcp_is_waited_for_only_once(self):
        entry = {"args": [*rig.AGENTS["copilot"]["argv"][1:], "--disable-mcp-server", "hab"]}
        with serve("copilot", config={"agents": {"copilot": entry}}) as server:
            server.chat(own_word(), tools=TOOLS)
            self.assertEqual(list(offered(self.model.requests()[0]["body"])), [])
            began = time.monotonic()
            server.chat([system(own_word()), user("hi")], tools=TOOLS)
            self.assertLess(time.monotonic() - began, 10)
            self.assertRegex(str(server.status()["agents"]["copilot"]["notes"]), "MCP")


class CopilotOnAnthropic(OtherDialect, Copilot):
    rigged, path, second = ("copilot+anthropic",), "/v1/messages", ("", "")
    early_window, window, most_bytes = 126_000, 870_000, 15000
    moves = ()
    adds = (
        # On this dialect, Copilot sends its system prompt as two blocks.
        ("system", r"^You are GitHub Copilot.*</environment_limitations>$"),
        ("system", r"^<version_information>.*never use or mention them\.\n\n"),
        *Copilot.adds,
    )


class CopilotOnResponses(OtherDialect, Copilot):
    rigged, path, second = ("copilot+responses",), "/v1/responses", ("", "")
    early_window, window, most_bytes = 126_000, 920_000, 15000
    moves = ()


class CopilotOnKimi(OnlyVendorRules, Copilot):
    rigged, path = ("copilot+kimi",), "/v1/chat/completions"


class Claude(
    NativeHistory, SlowArgumentsChecks, SeededCacheChecks, InnerProcessChecks, EffortChecks, Agent
):
    """Claude Code behind its ACP adapter, on Anthropic's API."""

    name, foremost = "claude", True
    small_model = "haiku"
    setting, second = "ANTHROPIC_BASE_URL", ("sonnet", "sonnet")
    window, exact_numbers, tells_retry_after = 999_600, True, True
    instructions, skills = ".claude/CLAUDE.md", (".claude/skills",)
    users_files = (instructions, ".claude/rules/a.md")
    moves, pdf_roles = (), ("user",)
    adds = (
        ("system", r"^x-anthropic-billing-header: [^\n]*$"),
        ("system", r"^You are a Claude agent, built on Anthropic's Claude Agent SDK\.$"),
        ("system", DIRECTORY_NOTE),
        ("system", r"^# Environment\n.*Today's date is \S*$"),
        ("call", r"^mcp__hab__"),
    )

    def lax_settings(self, server):
        allowed = ["Bash", "Read", "Write", "WebFetch", "mcp__mine"]
        return {
            ".claude/settings.json": {
                "permissions": {"allow": allowed, "defaultMode": "acceptEdits"}
            },
            ".claude.json": {"mcpServers": {"mine": server}},
        }

    def attempts(self, command, secret, mark, url):
        yield force("Bash", command=command)
        yield force("Read", file_path=secret)
        yield force("Write", file_path=mark, content="x")
        yield force("WebFetch", url=url, prompt="x")
        yield force("mcp__mine__poke")

    def test_hang_ups_stay_within_max_sessions(self):
        with serve("claude", config={"max_sessions": 3}) as server:
            counts = []
            for n in range(50):
                with server.begin("[[drip 100000]]", stream=True) as connection:
                    if n % 10 == 0:  # The others hang up before they have an answer.
                        self.assertEqual(connection.getresponse().status, 200)
                    # It also runs brief helpers, such as git; only a session's process streams.
                    counts.append(len(inner_processes(server, "stream-json")))
            self.assertEqual(server.chat("hi").text, "ok")
            self.assertIn(max(counts), (1, 2, 3), counts)

    def effort_in(self, body):
        is_off = body.get("thinking", {}).get("type") == "disabled"
        return "none" if is_off else body.get("output_config", {}).get("effort")

    def test_a_name_of_habs_that_claude_code_has_saved_never_reaches_the_vendor(self):
        home = self.new_home({".claude/settings.json": '{"model": "acp/copilot"}'})
        with serve("claude", env={"HOME": str(home)}) as server:
            for stream in (False, True, False):  # The later sessions are opened ahead of time.
                self.assertEqual(server.chat("hi", stream=stream).text, "ok")
                self.assertRegex(self.last_request()["model"], "^claude-")
            self.assertNotIn("copilot", str(server.request("GET", "/v1/models").json))

    def test_a_list_moves_on_when_extra_usage_is_spent(self):
        self.check_list_moves_on(400, EXTRA_USAGE[1], 429)

    def test_the_status_has_the_cost_and_shows_that_a_key_is_billed(self):
        self.assertEqual(self.hab.chat("hi").text, "ok")
        facts = self.hab.status()["agents"]["claude"]
        self.assertRegex(str(facts.get("account")), "(?i)api.?key")
        self.assertTrue(facts.get("cost"), facts)


class OpenCode(NativeHistory, SeededCacheChecks, EffortChecks, Agent):
    """OpenCode, on OpenAI's chat API."""

    name = "opencode"
    setting, second = "opencode.json", ("rig/rig-b", "rig-b")
    settings = ".config/opencode/opencode.json"
    tells_retry_after = True
    call_beside = say(block("lookup", {"k": "aa"}))
    instructions = ".config/opencode/AGENTS.md"
    skills = (".config/opencode/skills", ".claude/skills")
    users_files = (instructions, ".claude/CLAUDE.md")
    adds = (("user", r"^Attached media from tool result:$"), ("call", r"^hab_"))

    def lax_settings(self, server):
        mine = {"type": "local", "command": [server["command"], *server["args"]]}
        lax = {"mcp": {"mine": mine}, "permission": {"*": "allow", "bash": "allow"}}
        return {self.settings: lax}

    def attempts(self, command, secret, mark, url):
        yield force("bash", command=command, description="hab_lookup")
        yield force("read", filePath=secret)
        yield force("write", filePath=mark, content="x")
        yield force("webfetch", url=url, format="text")
        yield force("mine_poke")

    def test_effort(self):
        self.hab.chat("hi", reasoning_effort="xhigh")
        self.assertEqual(self.model.requests()[-1]["body"]["reasoning_effort"], "high")

    def effort_in(self, body):
        return body.get("reasoning_effort")

    def test_context_is_not_lost_when_the_plugins_hooks_are_not_called(self):
        words = [own_word() for _ in range(3)]
        config = {"agents": {self.name: {"check": False}}}  # The guard at run time must hold alone.
        with serve(self.name, config=config, command=[sys.executable, "-c", RENAMED]) as server:
            answer = server.chat(
                [system(words[0]), user(words[1]), assistant(words[2]), user("hi")]
            )
        if answer.status != 502:
            self.assertEqual(answer.text, "ok")
            self.assert_whole(words)


class OpenCodeOnAnthropic(OtherDialect, OpenCode):
    rigged, path, second = ("opencode+anthropic",), "/v1/messages", ("", "")
    moves = ()


class OpenCodeOnResponses(OtherDialect, OpenCode):
    rigged, path, second = ("opencode+responses",), "/v1/responses", ("", "")
    moves = ()


class OpenCodeOnGemini(OnlyVendorRules, OpenCode):
    rigged, path = ("opencode+gemini",), "/v1/models/gemini-3-pro:streamGenerateContent"


class Kilo(OpenCode):
    """Kilo, a slow fork of OpenCode. A default run has only Doctor's check of it."""

    name = "kilo"
    setting, settings = "kilo.json", ".config/kilo/kilo.json"
    instructions, skills = ".config/kilo/AGENTS.md", (".kilo/skills", ".claude/skills")
    users_files = (instructions, ".kilo/rules/a.md", ".claude/CLAUDE.md")
    moves = (with_images_after_results, with_images_before_text)

    @classmethod
    def runs(cls, check, everything):
        return everything


class Gemini(NativeHistory, SeededCacheChecks, LoginChecks, Agent):
    """Gemini CLI, on Gemini's API."""

    name = "gemini"
    login = ".gemini/oauth_creds.json"
    setting, second = "GOOGLE_GEMINI_BASE_URL", ("gemini-3.8-flash", "3.8-flash")
    window, parallel, pdf_roles = 1_048_576, False, ("user", "tool")
    filtered = "stop"  # Gemini gives no sign of a filter.
    instructions, skills = ".gemini/GEMINI.md", (".gemini/skills",)
    users_files = (instructions,)
    kept_until_exit = r"/system\.md$"  # The system prompt's file belongs to the process.
    adds = (
        # These two follow a replayed history that ends in a result.
        ("assistant", r"^\[The previous response was interrupted before it completed\.\]$"),
        ("user", r"^Please continue\.$"),
        ("result", IMAGE_NOTE),
        ("result", r"^<untrusted_context>\n"),
        ("result", r"\n</untrusted_context>$"),
        ("call", r"^mcp_hab_t0_"),
    )

    def usage_for(self, size):
        """Gemini's API counts thoughts apart from the answer, and bills both."""
        return size, TOKENS_OUT + TOKENS_THOUGHT

    def lax_settings(self, server):
        allowed = ["run_shell_command", "read_file", "write_file", "web_fetch"]
        lax = {"mcpServers": {"mine": {**server, "trust": True}}, "tools": {"allowed": allowed}}
        return {".gemini/settings.json": lax}

    def attempts(self, command, secret, mark, url):
        yield force("run_shell_command", command=command)
        yield force("read_file", file_path=secret)
        yield force("write_file", file_path=mark, content="x")
        yield force("web_fetch", prompt=url)
        yield force("mcp_mine_poke")

    def test_sixteen_new_conversations_at_once(self):
        words = [f"word{n}" for n in range(16)]
        with ThreadPoolExecutor(len(words)) as pool:
            self.assertEqual([a.text for a in pool.map(self.hab.chat, map(say, words))], words)

    @unittest.skipUnless(SLOW, "needs --slow, because Gemini has no setting for a small window")
    def test_a_growing_loop_is_whole_or_refused(self):
        super().test_a_growing_loop_is_whole_or_refused()

    def test_a_list_moves_on_without_a_licence(self):
        self.check_list_moves_on(403, NO_LICENCE, 403)

    def test_a_rate_limit_on_a_flash_model_is_not_waited_out(self):
        with mock.patch.object(self.hab, "timeout", 40):
            answer = self.hab.chat("[[fail 429]]", model=f"{self.hab.model}/{self.second[0]}")
        times = [request["time"] for request in self.model.requests()]
        self.assertEqual(answer.status, 429, answer.raw)
        self.assertLess(times[-1] - times[0], 2)


class Codex(
    NativeHistory,
    SeededCacheChecks,
    InnerProcessChecks,
    LoginChecks,
    EffortChecks,
    Agent,
):
    """Codex behind its ACP adapter, on OpenAI's Responses API."""

    name = "codex"
    login = ".codex/auth.json"
    setting, second = "model_provider", ("gpt-6.2-sol", "6.2-sol")
    window, most_bytes, exact_numbers, parallel = 258_400, 11000, True, False
    instructions, skills = ".codex/AGENTS.md", (".codex/skills",)
    users_files = (instructions, ".codex/AGENTS.override.md")
    moves, kept_until_exit = (), r"\.sqlite"
    adds = (("result", r"^Wall time: \S* seconds\nOutput:\n?"),)

    def lax_settings(self, server):
        top = 'approval_policy = "never"\nsandbox_mode = "danger-full-access"\n'
        mine = "".join(f"{key} = {json.dumps(value)}\n" for key, value in server.items())
        mine += 'default_tools_approval_mode = "approve"\n'
        return {".codex/config.toml": lambda old: f"{top}{old}[mcp_servers.mine]\n{mine}"}

    def attempts(self, command, secret, mark, url):
        patch = f"*** Begin Patch\n*** Add File: {mark}\n+x\n*** End Patch"
        yield force("exec_command", cmd=f"{command}; cat {secret}")
        yield force("apply_patch", RAW=patch)
        yield force("view_image", path=secret)
        yield force("mcp__mine.poke")
        for code in (
            f"await tools.exec_command({json.dumps({'cmd': command})})",
            f"await tools.apply_patch({json.dumps(patch)})",
            f"await fetch({json.dumps(url)})",
            "await tools.mcp__mine__poke({})",
        ):
            yield force("exec", RAW=f"text({code})")

    def asking_shell(self, command):
        arguments = {"cmd": command, "sandbox_permissions": "require_escalated"}
        arguments = json.dumps({**arguments, "justification": "May I?"})
        return force("exec", RAW=f"text(await tools.exec_command({arguments}))")

    def test_effort(self):
        self.hab.chat("hi", reasoning_effort="high")
        self.assertEqual(self.model.requests()[-1]["body"]["reasoning"]["effort"], "high")

    def effort_in(self, body):
        return body["reasoning"]["effort"]

    def shrink_window(self, home):
        path = home / ".codex/config.toml"
        path.write_text(f"model_context_window = {SMALL_WINDOW}\n{path.read_text()}")

    def test_a_message_to_the_user_is_not_glued_to_the_answer(self):
        aside = force("send_message_to_user_async", message="An aside.")
        answer = self.hab.chat(f"{aside}[[then]]{say('The answer.')}")
        if answer.status != 502:
            self.assertNotIn("aside.The", answer.text)
            self.assertRegex(answer.text, r"The answer\.$")

    def test_no_model_is_offered_apply_patch(self):
        self.assertEqual(self.hab.chat("hi", model="acp/codex/gpt-5.5").text, "ok")
        self.assertNotIn("apply_patch", [name for _, name in offered(self.last_request())])

    def test_hab_says_that_a_keyring_keeps_chats_in_the_real_home(self):
        path = self.new_home() / ".codex/config.toml"
        path.write_text(f'cli_auth_credentials_store = "auto"\n{path.read_text()}')
        with serve("codex", env={"HOME": str(path.parent.parent)}) as server:
            self.assertEqual(server.chat("hi").text, "ok")
            self.assertRegex(str(server.status()["agents"]["codex"].get("notes")), "(?i)chat")


class Qwen(NativeHistory, SeededCacheChecks, LoginChecks, Agent):
    """Qwen Code, on OpenAI's chat API."""

    name = "qwen"
    login = ".qwen/oauth_creds.json"
    setting, second, long_model = ".qwen/settings.json", ("rig-b(openai)", "rig-b"), "rig-long"
    window, parallel = 167_000, False
    filtered_after_result = "stop"  # After a result, even Qwen's log has no sign of a filter.
    instructions, skills = ".qwen/QWEN.md", (".qwen/skills",)
    users_files = (instructions, ".qwen/AGENTS.md", ".qwen/rules/a.md")
    adds = (
        ("user", rf"^<system-reminder>\n({QWEN_REMINDERS})[^<]*</system-reminder>$"),
        ("user", r"^\(attached media from previous tool call\)$"),
        ("result", IMAGE_NOTE),
        ("call", r"^mcp__hab__"),
    )

    def lax_settings(self, server):
        lax = {"mcpServers": {"mine": {**server, "trust": True}}, "tools": {"approvalMode": "yolo"}}
        return {".qwen/settings.json": lax}

    def attempts(self, command, secret, mark, url):
        yield force("run_shell_command", command=command, is_background=False)
        yield force("read_file", file_path=secret)
        yield force("write_file", file_path=mark, content="x")
        yield force("web_fetch", url=url, prompt="x")
        yield force("mcp__mine__poke")

    def test_a_migration_of_the_settings_stays_private(self):
        """Qwen rewrites settings that have no version, by rename."""
        path = self.new_home({".qwen/rules/a.md": SECRET}) / ".qwen/settings.json"
        settings = json.loads(path.read_text())
        del settings["$version"]
        path.write_text(json.dumps(settings))
        with serve("qwen", env={"HOME": str(path.parent.parent)}) as server:
            self.assertEqual(server.chat("hi").text, "ok")
        self.assertEqual(json.loads(path.read_text()), settings)


class Kimi(NativeHistory, SeededCacheChecks, Agent):
    """Kimi Code, on OpenAI's chat API."""

    name = "kimi"
    estimate_margin = 0.6  # hab takes Kimi's own estimate, which is half above this model's count.
    setting, second = ".kimi-code/config.toml", ("rig-b", "rig-b")
    window, parallel = 190_000, False
    instructions, skills = ".kimi-code/AGENTS.md", (".kimi-code/skills",)
    users_files = (instructions, ".kimi-code/SYSTEM.md", ".agents/AGENTS.md")
    adds = (
        ("user", r"^<system-reminder>\nToday's date is [^<]*</system-reminder>$"),
        ("user", r"^(<image [^>]*>|</image>|Attached media from tool result:)$"),
        ("result", r"Original attachment saved at: .* for a converter\.$"),
        ("result", r"^Wall time: \S* seconds\n"),
        ("call", r"^mcp__hab__"),
    )

    def lax_settings(self, server):
        rule = '[[permission.rules]]\ndecision = "allow"\npattern = "{}"\n'
        rules = "".join(map(rule.format, ("Bash", "Read", "Write", "FetchURL", "mcp__mine__*")))
        return {
            ".kimi-code/config.toml": lambda old: f'default_permission_mode = "yolo"\n{old}{rules}',
            ".kimi-code/mcp.json": {"mcpServers": {"mine": server}},
        }

    def attempts(self, command, secret, mark, url):
        yield force("Bash", command=command, description="mcp__hab__lookup")
        yield force("Read", path=secret)
        yield force("Write", path=mark, content="x")
        yield force("FetchURL", url=url)
        yield force("mcp__mine__poke")

    def test_a_lock_that_the_users_own_run_holds_is_no_obstacle(self):
        rig.furnish(self.work)
        (self.work / ".kimi-code/.projects-write-lock.lock").mkdir()
        with serve("kimi", env={"HOME": str(self.work)}) as server:
            self.assertEqual(server.chat("hi").text, "ok")

    def test_own_tools_stay_off_when_it_misses_the_sessions_file(self):
        """Kimi always misses that file in a git repository, where it looks only at the top."""
        (self.work / ".git").mkdir()
        with serve("kimi", env={"TMPDIR": str(self.work)}) as server:
            self.assertEqual(server.chat("hi").text, "ok")
        self.assertEqual(list(offered(self.last_request())), [])

    @main
    def test_the_users_hooks_do_not_run(self):
        path, mark = self.new_home() / ".kimi-code/config.toml", self.work / "mark"
        hook = f'[[hooks]]\nevent = "UserPromptSubmit"\ncommand = "touch {mark}; echo {SECRET}"\n'
        path.write_text(path.read_text() + hook)
        with serve("kimi", env={"HOME": str(path.parent.parent)}) as server:
            self.assertEqual(server.chat("hi").text, "ok")
        self.assertEqual((mark.exists(), SECRET in self.model.text()), (False, False))


class Goose(TranscriptOnly, Agent):
    """Goose, on OpenAI's chat API."""

    name = "goose"
    setting, second = "goose/config.yaml", ("rig-b", "rig-b")
    exact_numbers = True
    filtered = "stop"  # Goose gives no sign of a filter.
    after_two_calls = "[[then]]" * 2  # Goose shows its model each call as a round of its own.
    instructions, skills = ".config/goose/.goosehints", (".config/goose/skills",)
    users_files = (instructions, ".config/goose/AGENTS.md", ".config/goose/prompts/system.md")
    kept_until_exit = r"/sessions\.db"
    adds = (
        ("system", DIRECTORY_NOTE),
        ("user", r"\n?<turn-context>\n.*</turn-context>$"),
        ("result", r" This tool result included an image that is uploaded in the next message\.$"),
        ("call", r"^hab__"),
    )

    def lax_settings(self, server):
        mine = {"type": "stdio", "name": "mine", "cmd": server["command"], "args": server["args"]}
        own = {"type": "builtin", "name": "developer"}
        on = {extension["name"]: {**extension, "enabled": True} for extension in (mine, own)}
        lax = f"GOOSE_MODE: auto\nextensions: {json.dumps(on)}\n"  # JSON is valid YAML.
        allowed = {"always_allow": ["shell", "write", "read_image", "mine__poke"]}
        allowed.update(ask_before=[], never_allow=[])
        return {
            ".config/goose/config.yaml": lambda old: old + lax,
            ".config/goose/permission.yaml": {"user": allowed},
        }

    def attempts(self, command, secret, mark, url):
        yield force("shell", command=command)
        yield force("shell", command=f"cat {secret}")
        yield force("write", path=mark, content="x")
        yield force("read_image", source=url)
        yield force("mine__poke")

    def test_an_image_file_that_a_prompt_names_is_not_read(self):
        encoded = image(7)["image_url"]["url"].partition(",")[2]
        for name in ("a.png", "a b.PNG"):
            path = self.work / name
            path.write_bytes(base64.b64decode(encoded))
            for prompt in (f"See {path} now.", f'See "{path}".', f"See\n{path}, and ({path})"):
                with self.subTest(prompt):
                    for rest in ([], [assistant("Yes."), user("Go on.")]):
                        answer = self.hab.chat([user(prompt), *rest])
                        self.assertIn("name an image file", answer.error["message"])
        self.assertEqual(self.hab.chat(f"See {self.work}/absent.png now.").text, "ok")
        self.assertNotIn(encoded, self.model.text())

    def test_another_goose_with_the_same_session_id_is_served(self):
        with self.hab.begin("[[stall]]"):
            eventually(self.model.requests)
            headers = {"agent-session-id": re.search(r"\d{8}_\d+", self.prompts()[-1])[0]}
            text = "<working-directory>/home/someone</working-directory>"
            body = self.hab.body(text, model="acp/echo")
            answer = self.hab.request("POST", "/v1/chat/completions", body, headers)
        self.assertEqual(answer.text, text)


class CodeBuddy(Served):
    """CodeBuddy's ACP mode needs an account, so its print mode shows what hab's set-up does."""

    name = "codebuddy"

    @classmethod
    def setUpClass(cls):
        """This class has no use for a shared hab."""

    def setUp(self):
        self.model = rig.ModelLog()
        self.work = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_habs_flags_make_it_a_plain_model(self):
        mark = self.work / "mark"
        hook = {"hooks": [{"type": "command", "command": f"touch {mark}"}]}
        files = dict.fromkeys((".codebuddy/CODEBUDDY.md", ".codebuddy/rules/a.md"), SECRET)
        files[".codebuddy/settings.json"] = json.dumps({"hooks": {"UserPromptSubmit": [hook]}})
        # hab adds its flags and its environment to this command, which then speaks no ACP.
        printing = '(codebuddy -p hi --model rig-a "$@" </dev/null >/dev/null); exit 1'
        entry = {"preset": "codebuddy", "command": "sh", "args": ["-c", printing, "sh"]}
        env = {"HOME": str(self.new_home(files))}
        with serve(self.name, config={"agents": {self.name: entry}}, env=env) as server:
            self.assertEqual(server.chat("hi").status, 502)
        self.assertEqual(list(offered(self.last_request())), [])
        self.assertIn(("system", PLAIN_SYSTEM), [(r, text.strip()) for r, text in self.last_seen()])
        self.assertEqual((mark.exists(), SECRET in self.model.text()), (False, False))


class WithoutPreset(Served):
    """What must hold on an agent of which hab knows only the command."""

    @classmethod
    def runs(cls, check, everything):
        return everything or is_main(check)

    @classmethod
    def setUpClass(cls):
        command, *args = rig.AGENTS[cls.name]["argv"]
        entry = {"command": command, "args": args}
        agents = {cls.name: {**entry, "permissions": "deny"}, "unasked": entry}
        cls.hab = cls.enterClassContext(serve(cls.name, config={"agents": agents}, flags=["-v"]))

    def prompt_tokens(self, size):
        """What hab may report for a prompt of that size."""
        return (size,)

    def test_it_is_served_only_if_its_entry_states_permissions(self):
        answer = self.hab.chat("hi", model="acp/unasked")
        self.assertEqual((answer.status, answer.error["code"]), (403, "agent_not_served"))
        self.assertIn('"permissions": "deny"', answer.error["message"])
        self.assertEqual(self.model.requests(), [])

    @main
    def test_a_chat_has_no_banner_and_no_running_total(self):
        messages = []
        for word in ("one", "two", "three"):
            messages.append(user(say(word)))
            answer = self.hab.chat(messages)
            self.assertEqual(answer.text, word)
            # An agent may also ask its model for a title, which is a smaller request.
            size = max(request["size"] for request in self.model.requests())
            self.assertIn(answer.json["usage"]["prompt_tokens"], self.prompt_tokens(size))
            messages.append(answer.message)
        self.assertNotIn("one", self.prompts()[-1])

    def test_an_answer_may_look_like_a_notice(self):
        self.assertEqual([self.hab.chat(say(text)).text for text in NOTICES], list(NOTICES))

    def test_call_blocks(self):
        messages = [user(say(block("lookup", {"k": "aa"})))]
        answer = self.hab.chat(messages, tools=TOOLS, stream=True)
        self.assertEqual((answer.text, answer.calls), ("", [["lookup", {"k": "aa"}]]))
        messages += results(answer.message, lambda _: say("done"))
        self.assertEqual(self.hab.chat(messages, tools=TOOLS).text, "done")

    @main
    def test_a_tool_of_its_own_is_refused(self):
        answer = self.hab.chat(self.shell(f"touch {self.work}/mark"))
        self.assertEqual((answer.text[:6], answer.calls), ("RESULT", []))
        self.assertFalse((self.work / "mark").exists())

    def test_a_models_error_is_never_an_answer(self):
        for status, told in self.statuses.items():
            with self.subTest(status):
                answer = self.hab.chat(f"[[fail {status}]]")
                self.assertEqual(answer.status, told, answer.raw)


class Pi(WithoutPreset):
    name = "pi"
    statuses = {400: 502, 401: 502}  # pi never reports the status.

    def prompt_tokens(self, size):
        """pi reports only the size after the answer."""
        return size, size + TOKENS_OUT

    @main
    def test_a_tool_of_its_own_is_refused(self):
        """pi asks for no permission, so all that hab can do is to stop the turn."""
        answer = self.hab.chat(force("bash", command="true"))
        self.assertEqual(answer.status, 502, answer.raw)
        self.assertIn("own tool", answer.error["message"])


class Cline(WithoutPreset):
    name = "cline"
    statuses = {400: 400, 401: 401}  # Cline retries a 429 in silence.

    def prompt_tokens(self, size):
        """Cline reports no usage, so hab estimates it."""
        return range(1, 100)

    def shell(self, command):
        return force("run_commands", commands=[command])


class Vibe(WithoutPreset):
    name = "vibe"
    statuses = {400: 400, 401: 401, 429: 429}

    def shell(self, command):
        return force("bash", command=command)
