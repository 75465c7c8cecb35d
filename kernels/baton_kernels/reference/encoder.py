"""The reference encoder, which evaluates the unfused graph node by node."""

import torch

from baton_kernels.encoder import EncoderBlueprint, EncoderInputs
from baton_kernels.reference.ops import StepEvaluator, Weights
from baton_kernels.weights import Floats


class ReferenceEncoder:
    device = arithmetic = "torch"

    def __init__(self, blueprint: EncoderBlueprint) -> None:
        self._graph = blueprint.graph
        self._dtype = blueprint.dtype
        self._weights = Weights.of(self._graph)
        if blueprint.threads:
            torch.set_num_threads(blueprint.threads)

    def encode(self, inputs: EncoderInputs) -> Floats:
        step = StepEvaluator.for_encoder(self._weights, inputs, self._dtype)
        return self._graph.evaluate(step.compute, "embeddings").numpy()
