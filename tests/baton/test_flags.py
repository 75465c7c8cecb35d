import os
import re
import shlex

import pytest

from baton.cli import main, parse
from baton.flags import forward_flags, read
from baton.remote import RemoteSettings
from baton_config.settings import StartupError
from baton_engine.settings import EngineSettings
from baton_gateway.settings import GatewaySettings
from tests.paths import ROOT


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("BATON_")]:
        monkeypatch.delenv(name)


def arguments(line):
    return parse(shlex.split(line))[0]


def test_a_flag_wins_over_its_variable_and_that_over_the_default(monkeypatch):
    monkeypatch.setenv("BATON_BLOCK_SIZE", "32")
    monkeypatch.setenv("BATON_MAX_NUM_SEQS", "5")
    monkeypatch.setenv("BATON_ENABLE_PREFIX_CACHING", "False")
    monkeypatch.setenv("BATON_DTYPE", "")
    settings = read(EngineSettings, arguments("decode m --block-size 64"))
    assert settings == EngineSettings(block_size=64, max_num_seqs=5, enable_prefix_caching=False)


def test_children_read_what_serve_was_given():
    given = arguments(
        """serve m --kv-cache-memory 1.5GiB --no-enable-prefix-caching --hf-overrides '{"a": [1, "b c"]}'"""
    )
    words, _ = forward_flags(given, EngineSettings)
    settings = read(EngineSettings, parse(["prefill", "m", *words])[0])
    assert settings == EngineSettings(
        kv_cache_memory=3 << 29, enable_prefix_caching=False, hf_overrides={"a": [1, "b c"]}
    )


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("BATON_PORT", "tcp://host:80")
    with pytest.raises(StartupError, match="BATON_PORT: expected a whole number"):
        read(GatewaySettings, arguments("serve"))


def test_a_misspelt_variable_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("BATON_APIKEY", "sesame")
    with pytest.raises(SystemExit):
        main(["decode", "./missing"])
    assert "Did you mean BATON_API_KEY?" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("decode m --block-size 7", "--block-size: expected a multiple of 16"),
        ("decode m --listen 5602", "expected an address such as"),
        ("gateway m", "required: --decode"),
        ("verify ftp://x", "expected a URL such as"),
        ("serve m --api-key ''", "--api-key is empty"),
        ("serve m --api-key '[]'", "--api-key: a key is empty"),
        ("serve m --api-key k ' '", "--api-key: a key is empty"),
        ("serve --api-key k1 k2", "Put MODEL first, or repeat --api-key"),
        ("serve m --allowed-hosts https://a.test", "--allowed-hosts: expected a host name"),
        ("serve m --allowed-origins a.test", "--allowed-origins: expected an origin"),
        ("serve m --dtype half", "expected one of auto, bfloat16, float32"),
        ("serve m -pp=4", "--tensor-parallel-size divides a model"),
        ("""serve m --speculative-config '{"method": "eagle3"}' """, "no 'eagle3'"),
        ("""serve m --speculative-config '{"model": "d", "tree": 1}' """, "no tree"),
        ("serve m --max-model-length 9", "Did you mean --max-model-len?"),
        ("serve m --lora-modules sql", "--lora-modules: expected NAME=PATH, got 'sql'"),
        ("serve m --download-dir /models", "HF_HUB_CACHE"),
        ("serve m -q bitsandbytes", "comes quantized loads without the flag"),
        ("serve m --revision a b", "Remove b. A flag takes one value"),
        ("decode m --port 1", "Remove --port 1. See `baton decode --help`"),
        ("serve m --max-model-len 8x", "--max-model-len: expected a whole number"),
        ("serve m --swap-space", "--swap-space needs a value"),
    ],
)
def test_bad_input_says_what_to_change(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line))
    assert stop.value.code != 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "start", ["m", "--model m", "vllm serve m", "python3 -m vllm.entrypoints.openai.api_server --model=m"]
)
def test_a_vllm_line_keeps_its_meaning(start):
    line = f"""serve {start} --trust-remote-code --max_model_len 8192 --max-seq-len-to-capture 4096
        --gpu-memory-utilization=0.8 --tensor-parallel-size 1 --kv-cache-dtype fp8_e5m2 --enforce-eager"""
    given, notices = parse(shlex.split(line))
    assert given.model == "m"
    assert read(EngineSettings, given) == EngineSettings(
        max_model_len=8192, kv_cache_dtype="fp8_e5m2", gpu_memory_utilization=0.8, enforce_eager=True
    )
    idle = ["--trust-remote-code", "--max-seq-len-to-capture"]
    assert [notice.split()[0] for notice in notices] == idle


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        (
            "--tokenizer_mode mistral --config_format mistral --load_format mistral",
            3,
        ),
        ("--reasoning-parser gemma4 --chat-template examples/tool_chat_template_gemma4.jinja", 1),
        ("--limit-mm-per-prompt.image 4 --limit-mm-per-prompt.audio=1 --language-model-only", 0),
        ("-cc.pass_config.fuse=True -O3 --tool-call-parser openai --moe-backend triton", 3),
        ("""--speculative-config '{"method": "ngram"}' --tool-call-parser qwen3_coder""", 1),
    ],
)
def test_what_the_families_publish_is_taken_with_notices(flags, idle):
    given, notices = parse(shlex.split(f"serve {flags} --enable-auto-tool-choice m"))
    assert (given.model, read(GatewaySettings, given).chat_template, len(notices)) == ("m", None, idle)


def test_every_flag_that_cannot_be_honoured_is_named_in_one_error():
    with pytest.raises(StartupError, match="4 flags") as error:
        arguments("serve m -pp 8 --enable-sleep-mode --dtype half --speculative-config.method medusa")
    named = ["--pipeline-parallel-size", "--enable-sleep-mode", "--dtype", "--speculative-config"]
    assert all(flag in line for flag, line in zip(named, str(error.value).splitlines()[1:], strict=True))


def test_a_config_file_gives_flags_that_the_command_line_wins_over(tmp_path):
    text = "max-model-len: 9\nblock_size: 32\nno-enable-prefix-caching: true\nhf-overrides: {a: 1}\nport:\n"
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    given = arguments(
        f"""serve m --block-size 64 --config {tmp_path}/c.yaml --rope-scaling '{{"factor": 4}}' -dp 2"""
    )
    assert given.decode_workers == "2"
    assert read(EngineSettings, given) == EngineSettings(
        max_model_len=9,
        block_size=64,
        enable_prefix_caching=False,
        hf_overrides={"a": 1, "rope_scaling": {"factor": 4}},
    )


@pytest.mark.parametrize(
    ("text", "tokens"), [("32k", 32_000), ("32K", 32_768), ("25.6k", 25_600), ("auto", None), ("-1", None)]
)
def test_lengths_are_read_as_vllm_reads_them(text, tokens):
    assert read(EngineSettings, arguments(f"serve m --max-model-len {text}")).max_model_len == tokens


@pytest.mark.parametrize(
    "command", ["serve", "run-batch", "gateway", "prefill", "decode", "status", "verify", "ping"]
)
def test_every_flag_in_the_help_is_in_the_docs(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    page = (ROOT / "docs/cli.md").read_text().replace("[no-]", "")
    assert "--log-level" in flags
    assert flags <= set(re.findall(r"--[a-z-]+", page))


@pytest.mark.parametrize(
    "line",
    [
        "serve o/m --api-key k1 --api-key k,2",
        "serve o/m --api-key k1 k,2 --port 1",
        "serve --api_key k1 k,2 --model o/m",
        "serve vllm serve --api-key k1 k,2 o/m",
        "serve --api-key k1 --api-key k,2 o/m",
        """serve o/m --api-key '["k1", "k,2"]' """,
        "gateway o/m --api-key k1 k,2 --decode a:1",
        "run-batch o/m --api-key k1 k,2 -i a -o b",
    ],
)
def test_every_key_is_kept_and_reaches_a_child_outside_its_command_line(line, monkeypatch):
    given = arguments(line)
    assert (given.model, read(GatewaySettings, given).api_key) == ("o/m", ("k1", "k,2"))
    words, variables = forward_flags(given, GatewaySettings)
    assert "k1" not in repr([words, read(GatewaySettings, given)])
    monkeypatch.setenv("BATON_API_KEY", variables["BATON_API_KEY"])
    assert read(GatewaySettings, arguments("serve")).api_key == ("k1", "k,2")
    assert read(RemoteSettings, arguments("status")).api_key == "k1"


@pytest.mark.parametrize("key", ["a,b c", "[a]", "123", '"a"'])
def test_a_variable_that_is_no_json_list_is_one_key(key, monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", key)
    assert read(GatewaySettings, arguments("serve")).api_key == (key,)


def test_repeated_lists_are_joined():
    line = """serve m --allowed-origins '["http://A.test/"]' --allowed-origins http://b.test:1
        --allowed-hosts A.test:443 b.test,c.test --allowed-hosts '*.d.test'"""
    words, _ = forward_flags(arguments(line), GatewaySettings)
    settings = read(GatewaySettings, parse(["gateway", "m", "--decode=a:1", *words])[0])
    assert settings.allowed_origins == ("http://a.test", "http://b.test:1")
    assert settings.allowed_hosts == ("a.test", "b.test", "c.test", "*.d.test")


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("serve m --revision a --revision b", "--revision"),
        ("serve m -tp 2 --tensor-parallel-size 4", "--tensor-parallel-size"),
        ("serve m --speculation --no-speculation", "--speculation"),
        ("""serve m --hf-overrides '{"a": 1}' --hf-overrides.a 2""", "--hf-overrides"),
        ("decode m --listen a:1 --listen a:2", "--listen"),
        ("decode m --transport-secret hush1 --transport-secret hush2", "--transport-secret"),
        ("run-batch m -i a -i b -o c", "--input-file"),
    ],
)
def test_a_value_that_a_later_one_replaces_gets_a_notice(line, flag):
    (notice,) = parse(shlex.split(line))[1]
    assert notice.startswith(flag) and "more than once" in notice and "hush" not in notice
    assert parse(["serve", "m", "--port", "1", "--port", "1"])[1] == []
