"""A whole run of an agent, on a template that prints the date and the ids of calls."""

from baton_gateway.model import load_model
from baton_gateway.settings import GatewaySettings
from baton_wire.sockets import Address
from tests.end_to_end.api.test_structured import TOOLS
from tests.services.gateway.scripted import gateway_for
from tests.services.gateway.test_repeating import set_clock

TEMPLATE = (
    "{{ strftime_now('%Y-%m-%d') }} {{ tools | tojson }} go in <tool_call>\n"
    "{% for message in messages %}{{ message | tojson }}\n{% endfor %}"
)


def run_agent(gateway, pins):
    """Three turns. Returns each turn's choice, and the seed and fingerprint that it reported."""
    messages, choices, reported = [{"role": "user", "content": "Go"}], [], []
    for pin in pins:
        asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "logprobs": True}
        reply = gateway.chat(messages=messages, **asked, **pin).raise_for_status().json()
        (choice,) = reply["choices"]
        (call,) = choice["message"]["tool_calls"]
        messages += [choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "Done"}]
        choices.append(choice)
        reported.append({name: reply[name] for name in ("seed", "system_fingerprint")})
    return choices, reported


def test_a_run_repeats_bit_for_bit_on_another_gateway_and_another_day(tiny_server, tiny_llama, monkeypatch):
    def on(day, pins):
        set_clock(monkeypatch, day)
        model = load_model(tiny_llama, "m", GatewaySettings(chat_template=TEMPLATE))
        decode = Address.parse(tiny_server.decodes[0].address)
        with gateway_for(model, [], names=[decode], ready=False) as gateway:
            return run_agent(gateway, pins)

    choices, reported = on("2030-01-02", [{}] * 3)
    assert len({choice["message"]["tool_calls"][0]["id"] for choice in choices}) == 3
    assert on("2031-06-07", reported) == (choices, reported)
    other_day, _ = on("2031-06-07", [{"seed": pin["seed"]} for pin in reported])
    assert other_day[0]["logprobs"] != choices[0]["logprobs"]
