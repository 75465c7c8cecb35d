"""RoBERTa and XLM-RoBERTa: BERT's layers, with positions that count on from the padding token's id."""

from baton_engine.checkpoint.config import Config
from baton_engine.models.encoders import bert
from baton_engine.models.module import Module
from baton_kernels.ops import Node

encode = bert.encode


def padding_position(config: Config) -> int:
    return config.count("pad_token_id") if config.get("pad_token_id") != 0 else 0


def score_first_token(x: Node, model: Module) -> Node:
    model["pooler"].ignore()  # the head has a dense layer of its own
    return bert.score_first_token(x, model["classifier.dense"], model["classifier.out_proj"])


def classify(model: Module) -> Node:
    return score_first_token(encode(model), model)
