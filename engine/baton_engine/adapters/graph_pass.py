"""The pass that adds the ops of adapters to a graph."""

from baton_engine.adapters.layout import AdapterLayout, add_lora_ops
from baton_engine.checkpoint.config import Config
from baton_engine.checkpoint.weights import TracedTensors
from baton_engine.settings import LoraSettings
from baton_kernels.graph import Graph


def add_adapter_ops(
    graph: Graph, tensors: TracedTensors, config: Config, settings: LoraSettings
) -> tuple[Graph, AdapterLayout]:
    return add_lora_ops(graph, tensors, config, settings.max_lora_rank)
