"""Questions about images for a fleet, and what must hold of their answers."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

from benchmarks.testbed.answers import Answer, counter
from benchmarks.testbed.fleet import wait_until

CHAT = "/v1/chat/completions"


def body(messages, **fields):
    """Greedy, and with a `cache_salt` that misses every cache."""
    defaults = {
        "max_tokens": 12,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": True,
        "return_token_ids": True,
    }
    return defaults | {"messages": messages, "cache_salt": secrets.token_hex(8)} | fields


def respond(fleet, messages, **fields):
    response = fleet.post(CHAT, body(messages, **fields))
    assert response.status_code == 200, response.text
    return response.json()


def tower_runs(fleet):
    return counter(fleet, "prefill", "tower_runs") + counter(fleet, "decode", "tower_runs")


def answer_through_a_kill(rig, messages, **fields):
    """Kill the only decode worker in the middle of the answer, and start it again."""
    answer, (victim,), resumed = Answer([], []), rig.decodes, rig.status()["resumed"]

    def read():
        with rig.http.stream("POST", CHAT, json=body(messages, stream=True, **fields)) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    answer.add(json.loads(line[6:])["choices"][0])

    rig.brake(victim).slow(after=4)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        wait_until(
            lambda: reading.done() or (answer.tokens and rig.brake(victim).holds()), "a held answer", 280
        )
        victim.kill()
        victim.restart()
        reading.result()
    assert rig.status()["resumed"] == resumed + 1
    return answer
