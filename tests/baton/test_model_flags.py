"""Which of several models a flag or a variable reaches."""

import pytest

from baton.cli import parse
from baton.flags import read
from baton_config.settings import StartupError
from baton_engine.settings import EngineSettings
from baton_gateway.settings import GatewaySettings


def test_a_models_flags_reach_it_alone_and_the_hosts_and_the_servers_reach_all(monkeypatch):
    monkeypatch.setenv("BATON_DTYPE", "float32")
    monkeypatch.setenv("BATON_CPU_ISA", "portable")
    line = "serve a b c --quantization int4 --threads 3 --for b -q int8 --threads 1 --port 9"
    line += " --for=a --revision r"
    arguments, notices = parse(line.split())
    engines = [read(EngineSettings, each) for each in arguments.models]
    assert [
        (each.quantization, each.dtype, each.threads, each.cpu_isa, each.revision) for each in engines
    ] == [
        ("int4", "float32", 3, "portable", "r"),
        ("int8", "auto", 1, "portable", None),
        ("none", "auto", 3, "portable", None),
    ]
    assert {read(GatewaySettings, each).port for each in (arguments, *arguments.models)} == {9}
    assert notices == [
        "Only a takes BATON_DTYPE, --quantization. Another model's flags go after --for MODEL."
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve a b --for c --dtype float32", "--for c names none of the models, which are: a, b"),
        ("serve a b --for --dtype float32", "--for needs a MODEL"),
        ("serve a a", "a is given twice"),
        ("serve a b --for b c", "Remove c"),
        ("serve a b --for b --dtype half-baked", "--dtype: expected one of"),
    ],
)
def test_a_wrong_command_line_is_refused_by_name(line, message):
    with pytest.raises(StartupError, match=message):
        parse(line.split())
