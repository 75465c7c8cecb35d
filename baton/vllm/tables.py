"""What the flags of `vllm serve` mean to Baton."""

from types import MappingProxyType

_NO_GRAPHS = "Baton decides by itself which steps to capture"
_NO_CHOICE = "Baton has nothing to choose there"
_LOGGING = "--log-level sets what Baton logs"
_EXPERTS = "every rank has a part of each expert"
_ONE_LAYOUT = "Baton reads the model's config.json, tokenizer.json and weights in its own way"

# Flags that Baton ignores with a notice, and the reason that it gives. Options take a value, switches none.
IGNORED_SWITCHES = MappingProxyType({
    "--trust-remote-code": "Baton never runs a model's own code",
    "--enable-chunked-prefill": "prompts always go in chunks of --max-num-batched-tokens",
    "--enable-prompt-tokens-details": "usage always counts cached tokens",
    "--async-scheduling": _NO_CHOICE,
    "--headless": "a machine with a --node-rank above 0 never has a gateway",
    "--disable-custom-all-reduce": _NO_CHOICE,
    "--enable-expert-parallel": _EXPERTS,
    "--calculate-kv-scales": "8-bit KV always has a scale for each token and head",
    "--enable-flashinfer-autotune": _NO_CHOICE,
    "--disable-cascade-attn": _NO_CHOICE,
    "--disable-frontend-multiprocessing": _NO_CHOICE,
    "--enable-eplb": _EXPERTS,
    "--enable-reasoning": "reasoning is always parsed",
    "--skip-mm-profiling": _NO_CHOICE,
    "--disable-mm-preprocessor-cache": _NO_CHOICE,
    "--fully-sharded-loras": _NO_CHOICE,
    "--disable-log-requests": _LOGGING,
    "--enable-log-requests": _LOGGING,
    "--disable-log-stats": _LOGGING,
    "--disable-uvicorn-access-log": _LOGGING,
})  # fmt: skip
IGNORED_OPTIONS = MappingProxyType({
    "--max-seq-len-to-capture": f"{_NO_GRAPHS}; --max-model-len alone sets the context limit",
    "--compilation-config": _NO_GRAPHS,
    "--cuda-graph-sizes": _NO_GRAPHS,
    "--max-cudagraph-capture-size": _NO_GRAPHS,
    "--optimization-level": _NO_GRAPHS,
    "--num-speculative-tokens": "a draft's length follows its measured acceptance and cost",
    "--swap-space": "a preempted sequence is computed again, never swapped",
    "--seed": "give a seed in each request",
    "--scheduling-policy": "a request's priority always counts",
    "--distributed-executor-backend": _NO_CHOICE,
    "--guided-decoding-backend": _NO_CHOICE,
    "--attention-backend": _NO_CHOICE,
    "--moe-backend": _NO_CHOICE,
    "--all2all-backend": _NO_CHOICE,
    "--model-impl": _NO_CHOICE,
    "--api-server-count": _NO_CHOICE,
    "--stream-interval": "every token is sent as it comes",
    "--config-format": _ONE_LAYOUT,
    "--safetensors-load-strategy": _ONE_LAYOUT,
    "--allowed-local-media-path": "no request makes Baton open an image's path",
    "--media-io-kwargs": _NO_CHOICE,
    "--mm-encoder-tp-mode": _NO_CHOICE,
    "--mm-processor-cache-gb": _NO_CHOICE,
    "--mm-processor-cache-type": _NO_CHOICE,
    "--tool-server": "Baton runs no tools itself, and skips hosted ones in a request",
    "--device": "--backend chooses the kernels",
    "--uvicorn-log-level": _LOGGING,
    "--max-log-len": _LOGGING,
})  # fmt: skip
# Flags that are ignored only with these values.
IGNORED_VALUES = MappingProxyType({
    "--max-model-len": (("auto", "-1"), "the longest context that fits is the default"),
    "--tokenizer-mode": (("mistral", "hf", "slow"), _ONE_LAYOUT),
    "--load-format": (("mistral", "hf", "fastsafetensors", "runai_streamer"), _ONE_LAYOUT),
    "--quantization": (
        (
            "awq", "awq_marlin", "compressed-tensors", "gguf", "gptq", "gptq_marlin", "modelopt_fp4",
            "moe_wna16", "mxfp4", "auto-round", "fbgemm_fp8", "modelopt_mixed",
        ),
        "a checkpoint says how it is quantized",
    ),
})  # fmt: skip

_AS_FOLDER = "Download what you want into a folder, and give that as MODEL"
QUANTIZATION = "Baton has int8 and int4. A checkpoint that comes quantized loads without the flag"

# Flags that are refused, except with these harmless values, and the advice that goes with the error.
REFUSED: MappingProxyType[str, tuple[tuple[str, ...], str]] = MappingProxyType({
    "--pipeline-parallel-size": (("1",), "Remove the flag; --tensor-parallel-size divides a model"),
    "--tokenizer": ((), _AS_FOLDER),
    "--tokenizer-mode": (("auto",), "Remove the flag: Baton uses the model's tokenizer.json"),
    "--load-format": (("auto", "safetensors", "gguf"), "Remove the flag: MODEL says which"),
    "--generation-config": (("auto",), "Remove the flag, and set sampling in each request"),
    "--download-dir": ((), "Set the variable HF_HUB_CACHE instead"),
    "--hf-token": ((), "Set the variable HF_TOKEN instead"),
    "--task": (("auto", "generate"), "To embed or score, use --runner pooling"),
    "--weight-transfer-config": ((), "Remove it: weights come from disk, with --allow-runtime-updates"),
    "--kv-transfer-config": ((), "Remove the flag: prefill and decode are always separate here"),
})  # fmt: skip

RENAMED = MappingProxyType({
    "-tp": "--tensor-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--decode-workers",
    "--data-parallel-size": "--decode-workers",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
    "-q": "--quantization",
    "--kv-cache-memory-bytes": "--kv-cache-memory",
})  # fmt: skip
