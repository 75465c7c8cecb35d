"""How large the KV pool is made, on a host and on a card."""

import contextlib
import copy
import shutil
import subprocess
import sys

import pytest

from baton_config.settings import StartupError
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.quantization import read_scheme
from baton_engine.checkpoint.weights import Placeholders
from baton_engine.loading import devices, loader, placement, preflight
from baton_engine.loading.model_spec import Draft, ModelSpec
from baton_engine.settings import EngineSettings, Speculation
from baton_kernels import ops
from baton_kernels.graph import Graph
from baton_kernels.groups import E2M1, Grouping
from baton_kernels.triton import sizes
from baton_kernels.weights import Stored, Weight
from benchmarks.testbed import checkpoints
from tests import gguf_files
from tests.engine import stand_in_gpu
from tests.engine.checkpoint.test_checkpoints import edit
from tests.engine.checkpoint.test_quantized import quantize
from tests.engine.families import EXPERTS
from tests.engine.quantized import FORMATS, GPTQ, INT4

GIB = 2**30


@pytest.mark.parametrize(("memory", "fits"), [(16 * GIB, True), (3 * GIB, True), (GIB // 2, False)])
def test_default_pools_shrink_to_fit_but_keep_the_context(
    smollm, cache_folder, monkeypatch, caplog, memory, fits
):
    monkeypatch.setattr(devices, "host_bytes", lambda: memory)
    usual = EngineSettings(cache_dir=cache_folder, backend="cpu")
    settled = placement.resolve_settings(ModelSpec.read(smollm, usual), usual, [])
    assert ModelSpec.read(smollm, settled).context_limit == 8192
    preflight.check(smollm, usual, [])
    assert ("2 KV pools" in caplog.text) != fits


@pytest.fixture
def on_host(smollm, cache_folder, monkeypatch):
    """Size a model with Qwen3-8B's context and its 144 KiB of KV a token, on a host with this much memory."""
    shape = {"num_hidden_layers": 36, "num_key_value_heads": 8, "num_attention_heads": 8, "head_dim": 128}
    overrides = shape | {"max_position_embeddings": 40960}

    def sized(memory, draft=None, **given):
        monkeypatch.setattr(devices, "host_bytes", lambda: memory)
        settings = EngineSettings(cache_dir=cache_folder, backend="cpu", hf_overrides=overrides, **given)
        spec = ModelSpec.read_unsized(smollm, settings)
        return spec.with_pool(placement.resolve_settings(spec, settings, [], draft))

    return sized


def test_the_default_pool_grows_with_the_memory_and_holds_a_full_context_where_it_can(on_host):
    small, usual, large = (on_host(memory * GIB) for memory in (8, 16, 128))
    assert 20_000 < small.context_limit < usual.context_limit == large.context_limit == 40960
    assert 48 * GIB < 2 * large.blocks * large.cache.block_bytes < 64 * GIB
    assert on_host(8 * GIB, workers_per_host=1).context_limit == 40960
    assert on_host(16 * GIB, max_model_len=32768).context_limit == 32768
    with pytest.raises(StartupError, match=r"Raise --kv-cache-memory to 46\d\dMiB or more, or lower --max"):
        on_host(8 * GIB, max_model_len=32768)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_the_full_pools_of_a_hosts_workers_fit_beside_the_weights_and_the_drafts(on_host, workers):
    draft = on_host(16 * GIB)
    spec = on_host(16 * GIB, draft, workers_per_host=workers)
    weights, pool = spec.encoded_graph.weight_bytes(), spec.blocks * spec.cache.block_bytes
    assert weights + workers * (pool * 1.25 + weights) < 15 * GIB


@pytest.mark.parametrize(
    ("encoding", "dtype", "expected"),
    [
        ("bfloat16", "bfloat16", 10 * 160 * 2),
        ("int8", "bfloat16", 16 * (256 + 8 * 2)),
        ("int8", "float32", 16 * (256 + 8 * 4)),
        (Grouping(E2M1, 16, "float32"), "bfloat16", 16 * (128 + 16 * 2)),
        (Grouping(tuple(range(16)), 32, "float16", "zero_point"), "bfloat16", 16 * (128 + 8 * 2 * 2)),
        (Grouping(tuple(range(32)), 32, "int8", "int8", "float16"), "float32", 16 * (160 + 8 * 2 * 4)),
    ],
)
def test_a_card_holds_padded_codes_and_factors_in_its_dtype_and_a_tied_weight_once(encoding, dtype, expected):
    weight = Weight(Stored("F32", (10, 160), None), encoding)
    assert (
        sizes.weight_bytes(Graph({"logits": ops.Linear(ops.Embed(weight), ops.Projection(weight))}), dtype)
        == expected
    )


def test_planning_imports_neither_torch_nor_triton():
    script = f"import sys, {placement.__name__}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert sizes.__name__ in imported and not {"torch", "triton"} & set(imported)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    fields = EXPERTS | {"intermediate_size": 128, "dtype": "float32"}
    return checkpoints.write(tmp_path_factory.mktemp("plain"), "mixtral", **fields)


def estimated_and_true_bytes(folder, settings):
    spec = ModelSpec.read(folder, settings)
    with contextlib.ExitStack() as files:
        both = spec, ModelSpec.read(folder, settings, files)
    return [sizes.weight_bytes(each.encoded_graph, spec.dtype) for each in both]


SAID_IN_THE_CONFIG = {
    "gptq with zero points": {"sym": False},
    "gptq v2": {"sym": False},
    "compressed, 4 bits": {"group_size": 16},
    "compressed, with zero points": {"group_size": 32, "symmetric": False},
    "compressed mxfp4": {"group_size": 32},
}


@pytest.mark.parametrize("kind", FORMATS)
def test_the_estimate_from_a_config_is_the_checkpoints_size(plain, tmp_path, cache_folder, kind):
    make, config = FORMATS[kind][0], copy.deepcopy(FORMATS[kind][1])
    described = config["config_groups"]["group_0"]["weights"] if "config_groups" in config else config
    described |= SAID_IN_THE_CONFIG.get(kind, {})
    quantize(plain, tmp_path / "model", make, config)
    estimate, true = estimated_and_true_bytes(tmp_path / "model", EngineSettings(cache_dir=cache_folder))
    assert estimate == true


def targeting(**bits_by_target):
    groups = {
        name: {"targets": [target], "weights": {"type": "int" if bits == 4 else "float", "num_bits": bits}}
        for name, (target, bits) in bits_by_target.items()
    }
    return INT4 | {"config_groups": groups}


ATTENTION = {(layer, f"{name}_proj") for layer in range(11) for name in "qkvo"}
MLP = {(layer, f"{name}_proj") for layer in range(11) for name in ("gate", "up", "down")}
LAYER_1 = {each for each in ATTENTION | MLP if each[0] == 1}


@pytest.mark.parametrize(
    ("config", "unquantized"),
    [
        (INT4 | {"ignore": ["lm_head", "re:.*self_attn.*"]}, ATTENTION),
        (INT4 | {"ignore": ["language_model.model.layers.1.mlp.up_proj"]}, {(1, "up_proj")}),
        (INT4 | {"ignore": ["re:.*mlp.gate$", "re:(", None, 7, "re:layers"]}, set()),
        (targeting(a=("re:.*mlp.*", 4)), ATTENTION),
        (targeting(a=("Linear", 4), b=("re:.*mlp.*", 8)), MLP),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.language_model.layers.1.*"]}, LAYER_1),
        ({"quant_algo": "NVFP4", "exclude_modules": ["*.self_attn*", "mtp.layers.0*"]}, ATTENTION),
        (FORMATS["awq"][1] | {"modules_to_not_convert": ["model.layers.1.", "mlp.gate"]}, LAYER_1),
        (FORMATS["awq"][1] | {"modules_to_not_convert": ["model.layers.*.mlp"]}, MLP),
        (FORMATS["awq"][1] | {"modules_to_not_convert": None}, set()),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {}}}, ATTENTION),
        (
            GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]]},
            ATTENTION,
        ),
    ],
)
def test_the_estimate_honours_what_the_config_leaves_unquantized(config, unquantized):
    tensors = Placeholders(read_scheme(Config({"quantization_config": config})))
    found = {
        (layer, name)
        for block, matrices in (("self_attn", ATTENTION), ("mlp", MLP))
        for layer, name in matrices
        if tensors.weight(f"model.layers.{layer}.{block}.{name}.weight", (64, 64)).encoding is None
    }
    assert found == unquantized


@pytest.fixture
def load_on_card(monkeypatch, cache_folder):
    """Load a model and return its blueprint, after the draft model's if there is one."""

    def load(folder, draft=None, free=None, **settings):
        with monkeypatch.context() as patch:
            stand_in_gpu.install(patch, stand_in_gpu.gpu(16 * GIB), free=free)
            built = stand_in_gpu.record_builds(patch)
            loader.load(folder, EngineSettings(cache_dir=cache_folder, **settings), draft=draft)
        assert {backend for backend, _ in built} == {"triton"}
        return [blueprint for _, blueprint in built]

    return load


def weights_and_pool(blueprint):
    """The weights' size includes the scratch memory in which a large step dequantizes a matrix."""
    weights = sum(
        size(blueprint.graph, blueprint.dtype) for size in (sizes.weight_bytes, sizes.scratch_bytes)
    )
    return weights + blueprint.blocks * blueprint.cache.block_bytes


def test_the_pool_gets_what_is_left_of_the_share_or_of_the_free_memory(smollm, load_on_card):
    def pool(**given):
        (blueprint,) = load_on_card(smollm, **given)
        return blueprint.blocks * blueprint.cache.block_bytes

    assert 8 * GIB < pool(free=10 * GIB) < 9 * GIB - 269e6
    assert pool(free=10 * GIB) - pool(gpu_memory_utilization=0.5) == pytest.approx(2 * GIB, abs=2**19)
    assert pool(kv_cache_memory=14 * GIB) == pytest.approx(14 * GIB, abs=2**19)
    with pytest.raises(StartupError, match=r"context of 8,192 tokens.*Lower --max-model-len"):
        pool(gpu_memory_utilization=0.092, max_model_len=8192)


def test_the_pool_is_sized_from_the_checkpoint_where_the_config_misleads(plain, tmp_path, load_on_card):
    settings = EngineSettings(cache_dir=tmp_path)
    quantize(plain, tmp_path / "quantized", *FORMATS["awq"])
    misleading = edit(shutil.copytree(plain, tmp_path / "not"), {}, quantization_config=FORMATS["awq"][1])
    estimate, true = estimated_and_true_bytes(misleading, settings)
    (small,), (large,) = load_on_card(tmp_path / "quantized"), load_on_card(misleading)
    assert true - estimate > 10 * large.cache.block_bytes
    assert weights_and_pool(large) == pytest.approx(weights_and_pool(small), abs=large.cache.block_bytes)


def test_a_gguf_file_of_mixed_types_is_sized_by_each_tensors_own(tmp_path, load_on_card):
    contents, blueprints = gguf_files.contents(tmp_path), []
    for name, other in (("plain", "Q4_0"), ("mixed", "F32")):
        file = gguf_files.save(
            tmp_path / f"{name}.gguf", *contents, lambda each, kind=other: "Q4_0" if "ffn" in each else kind
        )
        blueprints += load_on_card(gguf_files.folder(file))
    small, large = blueprints
    less, more = (sizes.weight_bytes(each.graph, each.dtype) for each in blueprints)
    assert more - less > 10 * large.cache.block_bytes
    assert weights_and_pool(large) == pytest.approx(weights_and_pool(small), abs=large.cache.block_bytes)


def test_a_draft_model_counts_towards_the_share(smollm, load_on_card):
    (alone,), both = load_on_card(smollm), load_on_card(smollm, Draft(smollm, Speculation()))
    assert [blueprint.max_rows for blueprint in both] == [2048, 2048]
    buffers_of_the_draft = weights_and_pool(alone) - sum(map(weights_and_pool, both))
    assert 0 < buffers_of_the_draft < 400e6


def test_ranks_divide_the_weights_and_each_holds_its_heads_of_the_pool(smollm, cache_folder):
    def pool(ranks):
        settings = EngineSettings(cache_dir=cache_folder, tensor_parallel_size=ranks)
        cards = [devices.Card("card", 16 * GIB, has_bfloat16=True)] * ranks
        return placement.resolve_settings(ModelSpec.read(smollm, settings), settings, cards).kv_cache_memory

    assert pool(1) + 100e6 < pool(3) / 3 < pool(1) + 269e6
