"""Small seeded encoders written by transformers, which also says what they should compute."""

import json
import math
import string
from collections import deque

import numpy as np
import tokenizers
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from baton_engine.pooling import loader
from baton_engine.pooling.task import TaskOptions
from baton_engine.settings import EngineSettings
from benchmarks.testbed.checkpoints import noise

PADDING = 1
SMALL = {
    "vocab_size": 1000, "hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2,
    "num_attention_heads": 2, "max_position_embeddings": 256, "pad_token_id": PADDING, "bos_token_id": 0,
    "eos_token_id": 2, "num_labels": 1,
}  # fmt: skip
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
_MODERN = {"local_attention": 12, "cls_token_id": 0, "sep_token_id": 2, **_WINDOWED}
_BIASED = dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True)
_GEMMA = {"sliding_window": 12, "query_pre_attn_scalar": 48, **_GROUPED, **_WINDOWED}
CASES = {
    "bert": ("bert", {}),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}),
    "mpnet": ("mpnet", {}),
    "modernbert": ("modernbert", _MODERN),
    "qwen3": ("qwen3", _GROUPED),
    "embeddinggemma": ("gemma3_text", _GEMMA | {"use_bidirectional_attention": True}),
}
VARIANTS = {
    "roberta": ("roberta", {"hidden_act": "gelu_new"}),
    "modernbert with biases": ("modernbert", _MODERN | _BIASED | {"classifier_pooling": "mean"}),
    "causal gemma": ("gemma3_text", _GEMMA),
    "llama": ("llama", _GROUPED),
    "qwen2": ("qwen2", _GROUPED | {"is_causal": False}),
    "mistral": ("mistral", _GROUPED | {"is_causal": False, "sliding_window": 7}),
}
KINDS = {"embedder": AutoModel, "reranker": AutoModelForSequenceClassification, "lm": AutoModelForCausalLM}


def write(folder, case, kind="embedder", **fields):
    """Save a checkpoint, and return transformers' model. `kind` may also be one of its Auto classes."""
    family, own = (CASES | VARIANTS)[case]
    config = AutoConfig.for_model(family, **SMALL | own | fields)
    model = KINDS.get(kind, kind).from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():  # large, so that attention is sharp and a fault shows
        values = torch.tensor(noise(name, tensor.shape))
        is_scale = "norm" in name.lower() and name.endswith("weight") and family != "gemma3_text"
        tensor.copy_(
            values * 1.5 / math.sqrt(tensor.shape[-1]) if tensor.dim() > 1 else values / 5 + is_scale
        )
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def write_tokenizer(folder, **config):
    """Write a cased tokenizer in BERT's form, with a token for each letter."""
    special, letters = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"], string.ascii_letters + string.digits + ":<>"
    tokens = [*special, "yes", "no", *letters, *(f"##{letter}" for letter in letters)]
    pieces = tokenizers.models.WordPiece({token: at for at, token in enumerate(tokens)})
    tokenizer = tokenizers.Tokenizer(pieces)
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.enable_truncation(8)  # published files keep such settings from training
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | names | config
    )


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *modules, transformer=None, **model):
    """Add sentence-transformers' files. Each module is its class's name and its config."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            write_json(folder / f"{index}_{kind}" / "config.json", config)
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", transformer or {})
    write_json(folder / "config_sentence_transformers.json", model)


def random_tokens(length):
    """The padding token is among them, since RoBERTa's positions and a decoder's head treat it apart."""
    tokens = np.random.default_rng(length).integers(3, SMALL["vocab_size"], length).tolist()
    if length > 4:
        tokens[2] = tokens[-1] = PADDING
    return tokens


def token_types(tokens):
    return [int(at > len(tokens) // 2) for at in range(len(tokens))]


def forward(model, tokens):
    types = {"token_type_ids": torch.tensor([token_types(tokens)])}
    has_types = getattr(model.config, "type_vocab_size", 1) > 1
    return model(torch.tensor([tokens]), **types if has_types else {})


def expected(model, sequences):
    """Return a reranker's logits, or the mean of an embedder's hidden states."""
    results = (forward(model, tokens) for tokens in sequences)
    rows = [each.logits[0] if "logits" in each else each.last_hidden_state[0].mean(0) for each in results]
    return torch.stack(rows).float().numpy()


def load(folder, cache_folder, options=None, **settings):
    """An embedder without modules.json takes the mean."""
    is_plain = "Classification" not in (folder / "config.json").read_text()
    if options is None and is_plain and not (folder / "modules.json").exists():
        options = TaskOptions(pooling_type="MEAN")
    return loader.load(folder, EngineSettings(cache_dir=cache_folder, **settings), options)


def run(engine, sequences, prompt_length=0):
    waiting = deque(engine.spec.sequence(each, token_types(each), prompt_length) for each in sequences)
    results = []
    while waiting:
        results.append(engine.step(waiting))
    return np.concatenate(results)


def cosines(left, right):
    return (left * right).sum(-1) / np.linalg.norm(left, axis=-1) / np.linalg.norm(right, axis=-1)
