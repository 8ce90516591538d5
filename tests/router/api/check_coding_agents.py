"""Codex and Claude Code, with the settings in docs/agents.md, each hold a chat in which every turn calls a tool."""

import asyncio
import logging
import re
import socket
import subprocess
from itertools import pairwise

import pytest

from tests.support import ROOT
from tests.support.agent_model import AgentModel, call
from tests.support.fakes import FakeRunner
from trunkline_router.api.auth import parse_keys

PROGRAMS = ROOT / ".venv/coding-agents"
PAGE = (ROOT / "docs/agents.md").read_text()
KEY, TURNS, CONTEXT = "alice-key-0123456789", 10, 131_072
COMMAND, ANSWER = "echo tool-$((6 * 7))", "The answer is ready."

pytestmark = pytest.mark.usefixtures("fast_workers")


def settings(language, address):
    """Return the page's example in this language, for the test's server."""
    (block,) = re.findall(rf"(?s)```{language}\n(# (?:~/.codex|Claude Code).*?)```", PAGE)
    return re.sub(r"\bKEY\b", KEY, re.sub(r"\bMODEL\b", "fake", block)).replace("127.0.0.1:8000", address)


def codex(home, address, turn):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex/config.toml").write_text(settings("toml", address) + "[analytics]\nenabled = false\n")
    command = [PROGRAMS / "codex_cli_bin/bin/codex", "exec", "--skip-git-repo-check"]
    return [*command, *(["resume", "--last"] if turn else [])], {"TRUNKLINE_API_KEY": KEY}


def claude(home, address, turn):
    command = [PROGRAMS / "claude_agent_sdk/_bundled/claude", "--allowedTools=Bash(echo *)", "--print"]
    return [*command, *(["--continue"] if turn else [])], dict(
        re.findall(r"export (\w+)=(\S+)", settings("sh", address))
    )


async def start(cluster, monkeypatch, model, **options):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with `make coding-agents-check`"
    # Reading 50,000 tokens back through the page table at every step would take minutes.
    monkeypatch.setattr(FakeRunner, "_context", lambda runner, row, end: runner._tokens[row][:end])
    await model.start(cluster, max_model_len=CONTEXT, num_pages=16_384, router={"accounts": parse_keys(KEY)}, **options)


async def ask(cluster, client, home, turn=0, arguments=(), **environment):
    """Run one turn in the folder `project`, which must end with the model's answer."""
    (folder := home / "project").mkdir(exist_ok=True)
    command, variables = client(home, cluster.router.endpoint.http_address, turn)
    result = await asyncio.to_thread(
        subprocess.run,
        [*command, *arguments, f"Run the command, for time number {turn}."],
        env={"HOME": str(home), "PATH": "/usr/bin:/bin", **variables, **environment},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout.strip()) == (0, ANSWER), result.stderr


@pytest.mark.parametrize(
    ("client", "tool_call"),
    [(codex, call("exec_command", {"cmd": COMMAND})), (claude, call("Bash", {"command": COMMAND}))],
    ids=["codex", "claude"],
)
async def test_ten_turns_come_from_the_cache(cluster, caplog, monkeypatch, tmp_path, client, tool_call):
    caplog.set_level(logging.INFO, "trunkline_router.requests")
    model = AgentModel(f"<think>I need the shell.</think>{tool_call}", f"<think>It ran.</think>{ANSWER}")
    await start(cluster, monkeypatch, model)
    for turn in range(TURNS):
        await ask(cluster, client, tmp_path, turn)
        assert model.prompts[-1].count("tool-42") == turn + 1, model.prompts[-1][-2000:]

    requests = [record.fields for record in caplog.records if record.name == "trunkline_router.requests"]
    assert [each["code"] for each in requests] == ["OK"] * 2 * TURNS
    # A request's last token is sampled but never computed.
    computed = sum(each["prompt_tokens"] + each["completion_tokens"] - 1 for each, _ in pairwise(requests))
    cached = sum(each["cached_tokens"] for each in requests[1:])
    first, last = requests[0]["prompt_tokens"], requests[-1]["prompt_tokens"]
    print(f"\n{client.__name__}: {cached} of {computed} tokens cached; prompts grew from {first} to {last} tokens")
    assert cached >= 0.9 * computed


async def test_codex_applies_a_patch_that_its_grammar_corrected(cluster, monkeypatch, tmp_path):
    """Codex offers apply_patch only to a model whose name it knows. The model writes # where + must be."""
    patch = '*** Begin Patch\n*** Add File: a.txt\n#say "hi"\n*** End Patch'
    await start(cluster, monkeypatch, AgentModel(call("apply_patch", {"input": patch}), ANSWER), name="gpt-5.5")
    arguments = "--model=gpt-5.5", "--config=model_verbosity=medium", "--sandbox=workspace-write"
    await ask(cluster, codex, tmp_path, arguments=arguments)
    assert (tmp_path / "project/a.txt").read_text() == 'say "hi"\n'


async def test_claudes_thinking_budget_ends_the_reasoning(cluster, monkeypatch, tmp_path):
    """Claude Code sends a budget only to some models. This one never closes its reasoning by itself."""
    await start(cluster, monkeypatch, AgentModel(f"<think>{'x' * 1025}{ANSWER}"), name="claude-sonnet-4-5")
    await ask(cluster, claude, tmp_path, ANTHROPIC_MODEL="claude-sonnet-4-5", MAX_THINKING_TOKENS="1024")


async def test_claude_goes_on_after_it_reads_a_pdf(cluster, monkeypatch, tmp_path):
    (path := tmp_path / "project/a.pdf").parent.mkdir()
    path.write_bytes(b"%PDF-1.4\n%%EOF\n")
    await start(cluster, monkeypatch, model := AgentModel(call("Read", {"file_path": str(path)}), ANSWER))
    await ask(cluster, claude, tmp_path)
    assert "a file, which this model cannot see" in model.prompts[-1], model.prompts[-1][-2000:]
