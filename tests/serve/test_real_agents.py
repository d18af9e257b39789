"""The real Codex and Claude Code programs, against a scripted model on loopback.

They must be on PATH: `npm install -g @openai/codex @anthropic-ai/claude-code`. Each gets a fresh
HOME and a made-up key, with telemetry, updates and all other traffic switched off.
"""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from qiln import LLM
from qiln.serve.app import create_app
from qiln.serve.settings import ServerSettings
from tests.support.scripted import ANSWER, agent_checkpoint
from tests.support.serving import app_thread

pytestmark = pytest.mark.slow

KEY = "made-up"
COMMAND = "echo sun$((20 + 3))"
CODEX_CONFIG = """
model = "agent"
model_provider = "qiln"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}

[features]
apps = false
plugins = false
remote_plugin = false
tool_suggest = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
api_key_model_discovery = false
api_key_cyber_access_programs = false
model_catalog_lookup = false
skill_mcp_dependency_install = false
workspace_dependencies = false
unbounded_connection_retries = false

[model_providers.qiln]
name = "Qiln"
base_url = "{url}/v1"
env_key = "QILN_API_KEY"
"""
CLAUDE_SWITCHES = (
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"),
    *("DISABLE_AUTOUPDATER", "DISABLE_BUG_COMMAND", "DO_NOT_TRACK"),
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
)


@contextmanager
def scripted_server(folder, name, arguments):
    """Gives its address, and the path, body and status of each POST."""
    call = [f"\n{json.dumps({'name': name, 'arguments': arguments})}\n"]
    # The window keeps long prompts cheap.
    config = {"model_type": "mistral", "sliding_window": 64, "num_key_value_heads": 2}
    config["max_position_embeddings"] = 2**18
    seen = []

    async def recording(scope, receive, send):
        body = bytearray()

        async def receiving():
            message = await receive()
            body.extend(message.get("body", b""))
            return message

        async def sending(message):
            if "status" in message and body:
                seen.append((scope["path"], json.loads(body), message["status"]))
            await send(message)

        await app(scope, receiving, sending)

    with LLM(agent_checkpoint(folder / "model", call, **config), weights="exact", threads=1) as llm:
        app = create_app({"agent": llm}, ServerSettings(api_keys={"tester": KEY}))
        with app_thread(recording) as (port, _):
            yield f"http://127.0.0.1:{port}", seen
        (folder / "requests.json").write_text(json.dumps(seen))


def runner(program, folder, **variables):
    if (path := shutil.which(program)) is None:
        pytest.skip(f"{program} is not on PATH")
    (work := folder / "work").mkdir()
    (home := folder / "home").mkdir(exist_ok=True)
    env = {"PATH": os.environ["PATH"], "HOME": str(home), **variables}

    def run(*arguments):
        done = subprocess.run(
            [path, *arguments],
            cwd=work,
            env=env,
            input="",
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_codex_runs_a_tool_and_a_second_turn(tmp_path):
    run = runner("codex", tmp_path, QILN_API_KEY=KEY)
    (own := tmp_path / "home" / ".codex").mkdir()
    with scripted_server(tmp_path, "exec_command", {"cmd": COMMAND}) as (url, seen):
        (own / "config.toml").write_text(CODEX_CONFIG.format(url=url))
        assert ANSWER in run("exec", "--skip-git-repo-check", "Weather in Paris?")
        output = run("exec", "--skip-git-repo-check", "--json", "resume", "--last", "And now?")
    assert ANSWER in output and json.loads(output.splitlines()[-1])["usage"]["cached_input_tokens"]
    assert [status for *_, status in seen] == [200] * 3
    results = [item for item in seen[-1][1]["input"] if item["type"] == "function_call_output"]
    assert "sun23" in str(results)


def test_claude_code_runs_a_tool_and_a_second_turn(tmp_path):
    with scripted_server(tmp_path, "Bash", {"command": COMMAND}) as (url, seen):
        variables = dict.fromkeys(CLAUDE_SWITCHES, "1")
        variables |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY}
        run = runner("claude", tmp_path, ANTHROPIC_MODEL="agent", **variables)
        flags = ("--allowedTools=Bash(echo *)", "--output-format=json", "-p")
        first = json.loads(run(*flags, "Weather in Paris?"))
        second = json.loads(run("--continue", *flags, "And now?"))
    assert first["result"] == second["result"] == ANSWER
    assert second["usage"]["cache_read_input_tokens"] > 4 * second["usage"]["input_tokens"]
    assert {status for *_, status in seen} == {200} and "sun23" in str(seen[-1][1]["messages"])
