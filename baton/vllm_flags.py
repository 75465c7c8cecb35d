"""Make a pasted vLLM command line work, or say what to change."""

import difflib
import re
from collections.abc import Collection, Sequence
from types import MappingProxyType

from baton_wire.settings import StartupError

_NO_GRAPHS = "Baton decides by itself which steps to capture"
_NO_CHOICE = "Baton has nothing to choose there"
_LOGGING = "--log-level sets what Baton logs"

# Flags that change no answer here, and why. A value that follows one is dropped with it.
_IDLE_SWITCHES = MappingProxyType({
    "--enforce-eager": _NO_GRAPHS,
    "--trust-remote-code": "Baton never runs a model's own code",
    "--enable-chunked-prefill": "prompts always go in chunks of --max-num-batched-tokens",
    "--enable-prompt-tokens-details": "usage always counts cached tokens",
    "--async-scheduling": _NO_CHOICE,
    "--disable-custom-all-reduce": _NO_CHOICE,
    "--enable-expert-parallel": "each worker holds the whole model",
    "--calculate-kv-scales": "8-bit KV always has a scale for each token and head",
    "--disable-log-requests": _LOGGING,
    "--enable-log-requests": _LOGGING,
    "--disable-log-stats": _LOGGING,
    "--disable-uvicorn-access-log": _LOGGING,
})  # fmt: skip
_IDLE_OPTIONS = MappingProxyType({
    "--max-seq-len-to-capture": f"{_NO_GRAPHS}; --max-model-len alone sets the context limit",
    "--compilation-config": _NO_GRAPHS,
    "--swap-space": "a preempted sequence is computed again, never swapped",
    "--seed": "give a seed in each request",
    "--distributed-executor-backend": _NO_CHOICE,
    "--guided-decoding-backend": _NO_CHOICE,
    "--attention-backend": _NO_CHOICE,
    "--device": "--backend chooses the kernels",
    "--uvicorn-log-level": _LOGGING,
    "--max-log-len": _LOGGING,
})  # fmt: skip

_WHOLE_MODEL = "Each worker holds the whole model. Remove the flag; --decode-workers adds workers"
_AS_FOLDER = "Download what you want into a folder, and give that as MODEL"
_QUANTIZATION = "Baton has int8. A checkpoint that comes quantized loads without the flag"
# vLLM's names for what a checkpoint says of itself.
_STORED_KINDS = (
    "awq", "awq_marlin", "compressed-tensors", "gguf", "gptq", "gptq_marlin", "modelopt_fp4", "mxfp4",
)  # fmt: skip
_OVERRIDES = "Put it in --hf-overrides, a JSON object of config.json's keys"

# Flags that work only with the value that changes nothing, if there is one, and what to do otherwise.
_REFUSED: MappingProxyType[str, tuple[tuple[str, ...], str]] = MappingProxyType({
    "--tensor-parallel-size": (("1",), f"Baton has no tensor parallelism yet. {_WHOLE_MODEL}"),
    "--pipeline-parallel-size": (("1",), _WHOLE_MODEL),
    "--data-parallel-size": (("1",), "Use --decode-workers and --prefill-workers"),
    "--tokenizer": ((), _AS_FOLDER),
    "--tokenizer-mode": (("auto",), "Remove the flag: Baton uses the model's tokenizer.json"),
    "--load-format": (("auto", "safetensors", "gguf"), "Remove the flag: MODEL says which"),
    "--generation-config": (("auto",), "Remove the flag, and set sampling in each request"),
    "--download-dir": ((), "Set the variable HF_HUB_CACHE instead"),
    "--hf-token": ((), "Set the variable HF_TOKEN instead"),
    "--rope-scaling": ((), _OVERRIDES),
    "--rope-theta": ((), _OVERRIDES),
    "--speculative-config": ((), "Remove the flag: n-gram speculation is on already, and there is no other"),
    "--config": ((), "Give its settings as flags, or as BATON_* variables"),
    "--kv-transfer-config": ((), "Remove the flag: prefill and decode are always separate here"),
})  # fmt: skip

_RENAMED = MappingProxyType({
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "--kv-cache-memory-bytes": "--kv-cache-memory",
})  # fmt: skip
_TOKEN_COUNTS = ("--max-model-len", "--max-num-batched-tokens")
_SUFFIXES = MappingProxyType({"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20})
_LAUNCHER = re.compile(r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server")


def _spelt_out(count: str) -> str:
    """vLLM reads 32k as 32,000 and 32K as 32,768."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,3})?)([kKmM])", count)
    return str(round(float(match[1]) * _SUFFIXES[match[2]])) if match else count


def translate(words: Sequence[str], known: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the words in Baton's terms, and notices for the user. `known` holds Baton's own flags."""
    rest = list(words)
    if launcher := _LAUNCHER.match(" ".join(rest)):
        del rest[: len(launcher[0].split())]
    kept, notices = [], []

    def value_of(flag: str, attached: str) -> str:
        if not attached and (not rest or rest[0].startswith("--")):
            raise StartupError(f"{flag} needs a value.")
        return attached or rest.pop(0)

    while rest:
        word = rest.pop(0)
        if not re.match(r"--?[A-Za-z]", word):
            kept.append(word)
            continue
        flag, equals, attached = word.partition("=")
        flag = flag.replace("_", "-")
        flag = _RENAMED.get(flag, flag)
        if flag in _TOKEN_COUNTS:
            value = value_of(flag, attached)
            if (flag, value) in (("--max-model-len", "auto"), ("--max-model-len", "-1")):
                notices.append(f"{flag} {value} has no effect: the longest context that fits is the default.")
            else:
                kept.append(f"{flag}={_spelt_out(value)}")
        elif flag == "--quantization":
            if (value := value_of(flag, attached)) in _STORED_KINDS:
                notices.append(f"{flag} {value} has no effect: a checkpoint says how it is quantized.")
            elif value in ("none", "int8"):
                kept.append(f"{flag}={value}")
            else:
                raise StartupError(f"{flag} {value} is not supported. {_QUANTIZATION}.")
        elif flag in known:
            kept.append(flag + equals + attached)
        elif flag == "--model":
            kept.append(value_of(flag, attached))
        elif reason := _IDLE_SWITCHES.get(flag.replace("--no-", "--")):
            notices.append(f"{flag} has no effect: {reason}.")
        elif reason := _IDLE_OPTIONS.get(flag):
            value_of(flag, attached)
            notices.append(f"{flag} has no effect: {reason}.")
        elif flag in _REFUSED:
            harmless, advice = _REFUSED[flag]
            if not harmless:
                raise StartupError(f"Baton has no {flag}. {advice}.")
            if (value := value_of(flag, attached)) not in harmless:
                raise StartupError(f"{flag} {value} is not supported. {advice}.")
        else:
            near = difflib.get_close_matches(flag, known, 1, 0.8)
            advice = (
                f"Did you mean {near[0]}?" if near else "Remove it; `baton serve --help` lists the flags."
            )
            raise StartupError(f"Baton has no {flag}. {advice}")
    return kept, notices
