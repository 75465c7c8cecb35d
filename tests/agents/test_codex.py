"""The real Codex CLI, with an empty environment and the recipe's config.toml."""

import json
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import codex_cli_bin
import httpx
import pytest
from PIL import Image

from tests.agents import recipes, turns
from tests.agents.scripted_model import AFTER_SUMMARY, ANSWER, LONG_TASK, PASSWORD, SUMMARY, TASK
from tests.baton.serving import Serving
from tests.services.gateway.scripted import events_of


class Relay(BaseHTTPRequestHandler):
    """Passes requests and replies on unchanged, and keeps a copy of each."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = httpx.post(self.server.target + self.path, content=body, timeout=300, trust_env=False)
        self.server.exchanges.append((json.loads(body), events_of(reply.raise_for_status())[-1]["response"]))
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(reply.content)


class Codex:
    def __init__(self, folder):
        self._home, self._project = folder / "home", folder / "project"
        self._project.mkdir()
        Image.new("RGB", (8, 8)).save(self._project / "logo.png")
        (self._project / "notes.txt").write_text(f"The word is {PASSWORD}\n")
        (self._project / "long.txt").write_text("".join(f"{line} 0 1 2 3 4 5 6 7\n" for line in range(900)))
        self.start_afresh()

    def start_afresh(self, config=recipes.CODEX):
        shutil.rmtree(self._home, ignore_errors=True)
        (self._home / ".codex").mkdir(parents=True)
        (self._home / ".codex" / "config.toml").write_text(config)

    def run(self, *words):
        """Return the events that it prints."""
        command = [codex_cli_bin.bundled_codex_path(), "exec", "--json", "--skip-git-repo-check", *words]
        done = subprocess.run(
            command,
            env={"HOME": str(self._home)},
            cwd=self._project,
            input="",
            capture_output=True,
            text=True,
            timeout=280,
        )
        print(done.stdout[-6000:], done.stderr[-3000:])
        return list(map(json.loads, done.stdout.splitlines()))

    def record(self, server, *words):
        """Run it through a relay. Return its events, and each request with its response."""
        with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
            relay.target, relay.exchanges = server.url, []
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            url = f"model_providers.baton.base_url='http://127.0.0.1:{relay.server_port}/v1'"
            events = self.run("--config", url, *words)
            relay.shutdown()
        return events, relay.exchanges


@pytest.fixture
def codex(tmp_path, only_loopback):
    return Codex(tmp_path)


def finished(events, kind):
    return [
        event["item"]
        for event in events
        if event["type"] == "item.completed" and event["item"]["type"] == kind
    ]


def messages(events):
    return [item["text"] for item in finished(events, "agent_message")]


def as_turns(exchanges):
    usages = (response["usage"] for _, response in exchanges)
    return [
        turns.Turn(request, usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"])
        for (request, _), usage in zip(exchanges, usages, strict=True)
    ]


def replies(exchanges):
    """Item ids are random. Call ids are not: each is a digest of its whole prompt."""
    return [[item | {"id": None} for item in response["output"]] for _, response in exchanges]


def test_codex_finishes_a_task_with_tool_calls(baton, codex):
    events = codex.run(TASK)
    assert messages(events) == ["First the goal.", "Now the logo.", "I cannot see it.", ANSWER]
    assert PASSWORD in finished(events, "command_execution")[0]["aggregated_output"]
    assert events[-1]["type"] == "turn.completed"


def test_codex_takes_an_overflow_for_one_and_compacts_in_its_next_turn(baton, codex):
    codex.start_afresh(re.sub(r"model_context_window.*", "", recipes.CODEX))
    assert "ran out of room" in codex.run(LONG_TASK)[-1]["error"]["message"]
    events, exchanges = codex.record(baton, "resume", "--last", "Go on.")
    # The request for a summary is too long as well, so Codex drops its oldest items until it fits.
    *refused, summary, _ = (response for _, response in exchanges)
    assert {response["error"]["code"] for response in refused} == {"context_length_exceeded"}
    assert summary["output"][0]["content"][0]["text"] == SUMMARY
    assert events[-1]["type"] == "turn.completed"


def test_turns_compute_only_new_tokens_across_a_compaction_and_a_second_run_has_the_same_bits(
    baton, codex, checkpoint
):
    _, ((_, first), *_) = codex.record(baton, TASK)
    limit = first["usage"]["total_tokens"] + 500  # which Codex takes the image to exceed

    def run_with_compaction(server):
        codex.start_afresh()
        events, exchanges = codex.record(server, "--config", f"model_auto_compact_token_limit={limit}", TASK)
        assert messages(events) == ["First the goal.", "Now the logo.", AFTER_SUMMARY]
        run = as_turns(exchanges)
        return run, turns.prompts_of(run, "/v1/responses", checkpoint), replies(exchanges)

    baton.http.post("/reset_prefix_cache").raise_for_status()
    before = turns.num_computed_tokens(baton)
    run, prompts, answers = run_with_compaction(baton)
    computed = turns.num_computed_tokens(baton) - before
    print("Prompt and cached tokens:", [turn[1:] for turn in run], "Computed:", computed)
    turns.assert_only_new_tokens_were_computed(run, prompts)
    assert computed < sum(turn.num_prompt_tokens - turn.num_cached_tokens + 2 * turns.BLOCK for turn in run)
    start, following, summing_up, compacted = run
    # The request for a summary has no tools, so it shares only the instructions that come before them.
    assert start.num_cached_tokens == 0 and summing_up.num_cached_tokens > start.num_prompt_tokens / 3
    assert following.num_cached_tokens >= start.num_prompt_tokens - turns.BLOCK
    assert compacted.num_cached_tokens > start.num_prompt_tokens * 0.9

    bits, cached = turns.bits_of(baton, prompts)
    flags = ["--prefill-workers=0", "--no-enable-prefix-caching", "--threads=1"]
    with Serving(checkpoint, *recipes.SERVE[3:], *flags) as other:
        assert run_with_compaction(other.wait_ready())[1:] == (prompts, answers)
        assert turns.bits_of(other, prompts) == (bits, [0] * 4) and all(cached)
    (altered,), _ = turns.bits_of(baton, [[*prompts[0][:-99], 100, *prompts[0][-98:]]])
    assert altered[0]["text"] == bits[0][0]["text"] and altered != bits[0]  # so the bits do show the context
