"""Finding MODEL, against a hub of the test's own."""

import fcntl
import json
import signal

import pytest
import safetensors.torch
import torch

from baton.cli import main, parse
from baton.download import gguf_tags, models
from baton.serve import fine_tune
from baton_config.settings import StartupError
from baton_engine.loading import devices
from benchmarks.testbed.fleet import wait_until
from tests import gguf_files
from tests.baton.mock_hub import Hub, sha
from tests.engine.checkpoint.test_tekken import tekken_file


@pytest.fixture
def whole(gguf_source, gguf_data):
    """The files of a repository that a gateway can serve too."""
    return {path.name: path.read_bytes() for path in gguf_source.iterdir()}


@pytest.fixture
def as_gguf(gguf_data, tmp_path):
    def saved(metadata=(), tensors=(), kind="Q8_0"):
        def kind_of(name):
            return "TQ2_0" if "ternary" in name else kind

        file = tmp_path / "saved.gguf"
        return gguf_files.save(
            file, gguf_data[0] | dict(metadata), gguf_data[1] | dict(tensors), kind_of
        ).read_bytes()

    return saved


@pytest.fixture
def single(whole):
    return {name: whole[name] for name in ("config.json", "model.safetensors")}


def test_only_the_indexed_shards_are_fetched_and_then_the_hub_is_left_alone(single, tmp_path):
    tensors = list(safetensors.torch.load(single["model.safetensors"]).items())
    index = {"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}}
    wanted = {
        "config.json": single["config.json"],
        "model.safetensors.index.json": json.dumps(index).encode(),
        "part-1.safetensors": safetensors.torch.save(dict(tensors[:5])),
        "part-2.safetensors": safetensors.torch.save(dict(tensors[5:])),
    }
    hub = Hub(wanted | {"consolidated.safetensors": b"3", "pytorch_model.bin": b"4"})
    assert hub.resolve(tmp_path).split() == list(wanted)

    hub.asked.clear()
    assert hub.resolve(tmp_path).split() == list(wanted)
    assert hub.asked == []

    next(tmp_path.rglob("part-2.safetensors")).unlink()  # as if the download had been interrupted
    assert hub.resolve(tmp_path).split() == list(wanted)


def test_a_single_file_wins_over_a_stale_index_and_further_templates_are_fetched(single, tmp_path):
    files = single | {
        "model.safetensors.index.json": json.dumps({"weight_map": {"a": "gone.safetensors"}}).encode(),
        "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    }
    assert Hub(files).resolve(tmp_path).split() == sorted(files)


def test_a_revision_is_fetched_and_kept_beside_main(single, tmp_path):
    hub = Hub(single, v2=single | {"chat_template.jinja": b"new"})
    assert hub.resolve(tmp_path).split() == sorted(single)
    for revision in ("v2", sha("v2")):
        assert "chat_template.jinja" in hub.resolve(tmp_path, "owner/name", "--revision", revision)
        assert bool(hub.asked) == (revision == "v2")
        hub.asked.clear()
    assert "has no revision 'v3'" in hub.resolve(tmp_path, "owner/name", "--revision", "v3")


def test_a_mirror_that_names_commits_in_its_own_way_serves_both_kinds_of_model(single, as_gguf, tmp_path):
    hub = Hub(single | {"Q8_0/m-Q8_0.gguf": as_gguf()})
    hub.own_commit = sha("unlisted")
    for _ in range(2):
        hub.asked.clear()
        assert hub.resolve(tmp_path / "one").split() == sorted(single)
        assert "tokenizer.json" in hub.resolve(tmp_path / "other", "owner/name:Q8_0")
    assert hub.asked == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_download_leaves_no_partial_file_for_good(single, tmp_path, number):
    def partial_files():
        return [path.name for path in tmp_path.rglob("*.incomplete")]

    hub, weights = Hub(single), sha("main" + "model.safetensors")
    hub.flowing.clear()
    with hub.client(tmp_path) as process:
        wait_until(lambda: any(name.startswith(weights) for name in partial_files()), "the download")
        (next(tmp_path.rglob("blobs")) / "live.1.incomplete").touch()  # another program's
        process.send_signal(number)
        assert process.wait() != 0
    assert len(partial_files()) == (1 if number == signal.SIGTERM else 2)
    with (next(tmp_path.rglob(".locks/models--*")) / "live.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert hub.resolve(tmp_path).split() == sorted(single)
    assert partial_files() == ["live.1.incomplete"]


def test_a_tag_fetches_only_that_gguf_file_with_its_parts(gguf_data, tmp_path):
    (tmp_path / "Q8_0").mkdir()
    gguf_files.save(tmp_path / "Q8_0/m-Q8_0.gguf", *gguf_data, split_max_tensors=12)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in (tmp_path / "Q8_0").iterdir()}
    others = ("mmproj-Q8_0.gguf", "m-IQ4_NL.gguf", "m-Q4_0.gguf", "m-large-Q4_0.gguf")
    hub = Hub(parts | dict.fromkeys(others, b"1"))
    folder = hub.download(tmp_path, "owner/name:q8_0")
    assert (folder / "tokenizer.json").is_file()
    assert {path.split("/", 5)[5] for path in hub.asked if "/resolve/" in path} == set(parts)

    hub.asked.clear()
    assert hub.download(tmp_path, "owner/name:Q8_0") == folder
    assert hub.asked == []

    assert "one of: m-Q4_0, m-large-Q4_0." in hub.download(tmp_path, "owner/name:Q4_0")
    choices = "one of: Q8_0, IQ4_NL, m-Q4_0, m-large-Q4_0."
    assert choices in hub.download(tmp_path, "owner/name:Q4_NL")
    assert f"owner/name:TAG, with {choices}" in hub.download(tmp_path)


def test_the_best_vision_tower_beside_a_gguf_file_comes_with_it(as_gguf, tmp_path, caplog):
    towers = ("mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-Q8_0.gguf", "other/mmproj-BF16.gguf")
    hub = Hub({"m-Q8_0.gguf": as_gguf()} | dict.fromkeys(towers, b"1"))
    hub.download(tmp_path, "owner/name:Q8_0")
    assert sorted(hub.downloaded) == ["m-Q8_0.gguf", "mmproj-BF16.gguf"]
    (tower,) = tmp_path.glob("models--owner--name/snapshots/*/mmproj*")
    assert f"The vision tower in {tower} is not used" in caplog.text  # so the engine looked at this one

    hub.asked.clear()
    hub.download(tmp_path, "owner/name:Q8_0")
    assert hub.asked == []

    # A cache that has only the model gets the tower at the next start, or else serves text.
    tower.resolve().unlink()
    tower.unlink()
    hub.refusal = {"X-Error-Code": "GatedRepo"}
    assert (hub.download(tmp_path, "owner/name:Q8_0") / "config.json").is_file()
    assert "The model takes no images without mmproj-BF16.gguf" in caplog.text
    hub.refusal = None
    hub.download(tmp_path, "owner/name:Q8_0")
    assert tower.is_file()
    assert hub.downloaded.count("m-Q8_0.gguf") == 1


@pytest.mark.parametrize(("named", "branch"), [(None, "main"), ("trained-on", "trained-on")])
def test_an_adapters_revision_is_not_taken_for_its_bases(whole, tmp_path, monkeypatch, named, branch):
    config = {"base_model_name_or_path": "owner/name", "revision": named}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    monkeypatch.setenv("BATON_REVISION", "of-the-adapter")
    arguments, _ = parse(["serve", str(tmp_path)])
    fine_tune.replace_by_base(arguments)
    with Hub(whole, **{"trained-on": whole}).in_this_process(tmp_path / "hub"):
        assert models.fetch_config(arguments.model, fine_tune.engine_settings(arguments)).name == sha(branch)


PUBLISHED_NAMES = {
    "Q4_K_M": "Qwen3.8-27B-Q4_K_M.gguf",
    "UD-Q4_K_M": "Qwen3.8-27B-UD-Q4_K_M.gguf",
    "q4_k_xl": "Qwen3.8-27B-UD-Q4_K_XL.gguf",
    "Q8_0": "Qwen3.8-27B-Q8_0.gguf",
    "BF16": "BF16/Qwen3.8-27B-BF16-00001-of-00002.gguf",
    "Q4_0": "gemma-4-12B_q4_0-it.gguf",
    "Q5_K_M": "Qwen3.8-27B-MTP.Q5_K_M.gguf",
    "IQ4_XS": "tuned-IQ4_XS-imatrix.gguf",
    "a/plain.gguf": "a/plain.gguf",
    "b/plain": "b/plain.gguf",
}
COMPANIONS = [
    "MTP/mtp-Qwen3.8-27B-Q8_0.gguf", "mtp-gemma-4-12B-Q4_0.gguf", "mmproj-BF16.gguf", "m-mmproj-F16.gguf",
    "imatrix_unsloth.gguf", "BF16/Qwen3.8-27B-BF16-00002-of-00002.gguf", "README.md",
]  # fmt: skip


def test_every_model_of_a_repository_has_a_tag_and_no_companion_file_has_one():
    names = [*COMPANIONS, *PUBLISHED_NAMES.values()]
    assert gguf_tags.models(names) == sorted(PUBLISHED_NAMES.values())
    for tag, name in PUBLISHED_NAMES.items():
        assert gguf_tags.matching(names, tag) == [name]
        assert gguf_tags.matching(names, gguf_tags.tag_of(name, names)) == [name]
    assert [gguf_tags.matching(names, tag) for tag in ("F16", "Q4_K", "Q4")] == [[], [], []]


def test_a_cached_file_does_not_stand_in_for_one_that_the_tag_matches_better(as_gguf, tmp_path):
    hub = Hub({"m-UD-Q4_K_M.gguf": as_gguf(), "m-Q4_K_M.gguf": as_gguf(kind="Q4_0")})
    assert hub.download(tmp_path, "owner/name:UD-Q4_K_M") != hub.download(tmp_path, "owner/name:Q4_K_M")
    assert hub.downloaded == list(hub.branches["main"])


TERNARY = {"ternary.weight": torch.ones(2, 256).numpy()}


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({}, TERNARY, "ternary.weight is of type TQ2_0"),
        ({"prism.hadamard.version": 1}, {}, "sets prism.hadamard.version"),
        ({}, {"blk.1.ffn_up.weight": None}, "in m-Q4_K_XL.gguf lack model.layers.1.mlp.up_proj.weight"),
        ({"tokenizer.chat_template": "{% if %}"}, {}, "The chat template is broken"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header_with_the_tag_of_one_that_loads(
    as_gguf, tmp_path, metadata, tensors, message
):
    files = {"m-Q4_K_XL.gguf": as_gguf(metadata, tensors), "m-Q4_K_M.gguf": as_gguf(tensors=TERNARY)}
    hub = Hub(files | {"m-F32.gguf": as_gguf(kind="F32"), "m-Q5_0.gguf": as_gguf(kind="Q5_0")})
    refusal = hub.download(tmp_path, "owner/name:Q4_K_XL")
    assert message in refusal
    assert "passes the same checks: owner/name:Q5_0 " in refusal
    assert hub.downloaded == []


def test_a_gguf_file_that_is_too_large_is_refused_with_the_tag_of_one_that_fits(
    as_gguf, tmp_path, monkeypatch
):
    hub = Hub({f"m-{kind}.gguf": as_gguf(kind=kind) for kind in ("F32", "F16", "Q4_0")})
    monkeypatch.setattr(devices, "host_bytes", lambda: len(hub.branches["main"]["m-F16.gguf"]) // 2)
    refusal = hub.download(tmp_path, "owner/name:F32")
    assert "GB of memory" in refusal
    assert "owner/name:Q4_0 " in refusal
    assert hub.downloaded == []


def test_no_other_file_is_advised_when_the_model_itself_is_the_cause(as_gguf, tmp_path):
    hub = Hub({f"m-Q{bits}_0.gguf": as_gguf({"general.architecture": "mamba"}) for bits in (4, 5, 8)})
    refusal = hub.download(tmp_path, "owner/name:Q4_0")
    assert "architecture 'mamba'" in refusal
    assert "owner/name:" not in refusal
    assert len({path for path in hub.asked if "/resolve/" in path}) == 2


@pytest.mark.parametrize("ranges", [True, False])
def test_a_header_and_its_rope_factors_read_the_same_from_the_hub_as_from_disk(as_gguf, tmp_path, ranges):
    from baton_engine.checkpoint.gguf import header

    factors, parsed = torch.arange(1.0, 9.0).numpy(), []
    hub = Hub(
        {"m-Q8_0.gguf": as_gguf({"general.description": "long " * 50_000}, {"rope_freqs.weight": factors})}
    )
    hub.ranges = ranges
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            header, "parse", lambda files, parse=header.parse: parsed.append(parse(files)) or parsed[-1]
        )
        assert hub.download(tmp_path, "owner/name:Q8_0").is_dir()
    remote, local = ((each.metadata, each.tensors, each.rope_factors) for each in parsed)
    assert remote == local
    assert remote[2] == {"rope_freqs.weight": factors.tolist()}


@pytest.mark.parametrize(
    ("tensors", "files", "message"),
    [
        ({"model.norm.weight": None}, {}, "in owner/name lack model.norm.weight"),
        ({"model.extra.weight": torch.ones(2)}, {}, "have model.extra.weight, for which"),
        ({"model.norm.weight": torch.ones(2)}, {}, "has the shape (2,)"),
        (
            {},
            {"model.safetensors": b"version https://git-lfs"},
            "Cannot read the header of model.safetensors",
        ),
        ({}, {"model.safetensors": None, "pytorch_model.bin": b"1"}, "has no model.safetensors"),
        ({}, {"tokenizer.json": None, "tokenizer.model": b"1"}, "has no tokenizer.json"),
    ],
)
def test_a_checkpoint_is_refused_before_its_weights_are_downloaded(whole, tmp_path, tensors, files, message):
    def present(mapping):
        return {name: value for name, value in mapping.items() if value is not None}

    weights = safetensors.torch.save(present(safetensors.torch.load(whole["model.safetensors"]) | tensors))
    hub = Hub(present(whole | {"model.safetensors": weights} | files))
    assert message in hub.download(tmp_path)
    assert "model.safetensors" not in hub.downloaded


def test_a_repository_whose_only_tokenizer_is_tekkens_is_served(single, tmp_path):
    hub = Hub(single | {"tekken.json": json.dumps(tekken_file(13)).encode()})
    for _ in ("from the hub", "from its cache"):
        folder = hub.download(tmp_path)
        assert (folder / "model.safetensors").read_bytes() == single["model.safetensors"]
        assert (folder / "tokenizer.json").is_file()
    assert hub.downloaded.count("tekken.json") == 1


def test_tekkens_file_is_not_needed_beside_a_tokenizer_json(whole, tmp_path):
    folder = Hub(whole | {"tekken.json": b"1"}).download(tmp_path)
    assert {path.name for path in folder.iterdir()} == set(whole)


@pytest.mark.parametrize("model", ["owner/name", "owner/name:Q4_K_M"])
@pytest.mark.parametrize(
    "reason", ['User Access Token "ci" is expired', "Invalid credentials in Authorization header"]
)
def test_a_token_that_the_hub_refuses_is_named_with_the_hubs_reason(tmp_path, model, reason):
    refusal = Hub(refusal={"X-Error-Message": reason}).download(tmp_path, model, token="hf_expired")
    assert f"refused your token for owner/name: {reason}. Set HF_TOKEN" in refusal
    assert "hf_expired" not in refusal


def test_a_gguf_file_is_known_by_its_content_as_ollama_stores_it(as_gguf, tmp_path):
    (blob := tmp_path / f"sha256-{'ab' * 32}").write_bytes(as_gguf())
    assert gguf_files.load(blob).fingerprint == gguf_files.load(tmp_path / "saved.gguf").fingerprint


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(tmp_path):
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    hub = Hub({"config.json": json.dumps(config).encode(), "model.safetensors": b"1"})
    assert "mamba" in hub.resolve(tmp_path).lower()
    assert not [path for path in hub.asked if path.endswith(".safetensors")]


@pytest.mark.parametrize("beside_its_base", [True, False])
def test_an_adapter_that_would_not_be_applied_is_refused_before_any_weights_are_fetched(
    single, tmp_path, beside_its_base
):
    files = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"1"}
    files |= single if beside_its_base else {}
    hub = Hub(files)
    for _ in ("from the hub", "from its cache"):
        assert "has an adapter (adapter_config.json)" in hub.resolve(tmp_path / "hub")
    assert not [path for path in hub.asked if path.endswith(".safetensors")]

    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(StartupError, match=r"has an adapter \(adapter_config\.json\)"):
        models.fetch_config(str(tmp_path))


def test_a_model_on_disk_that_is_too_large_for_memory_is_refused_before_it_is_read(tiny_llama, capsys):
    sizes = {"hidden_size": 10**6, "intermediate_size": 10**9, "head_dim": 16}
    with pytest.raises(SystemExit, match="1"):
        main(["decode", str(tiny_llama), "--hf-overrides", json.dumps(sizes)])
    assert "GB of memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("refusal", "advice"), [("GatedRepo", "Accept its terms"), ("RepoNotFound", "Check the spelling")]
)
def test_a_refusal_by_the_hub_says_what_to_do(refusal, advice, tmp_path):
    assert advice in Hub(refusal={"X-Error-Code": refusal}).resolve(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "has no config.json"),
        ("absent.gguf", "There is no file"),
        ("absent", "There is no folder"),
        ("model.bin", "is a file"),
    ],
)
def test_a_wrong_path_is_not_taken_for_a_hub_id(name, message, tmp_path):
    (tmp_path / "model.bin").touch()
    with pytest.raises(StartupError, match=message):
        models.fetch_config(str(tmp_path / name))
