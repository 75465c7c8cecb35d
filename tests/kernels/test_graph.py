"""A graph's outputs need not be logits, and there may be several."""

import pytest

from baton_kernels import fusion, ops, sharding
from baton_kernels.graph import Graph
from tests.kernels import toys

HIDDEN = ops.Norm(ops.Outputs(ops.Embed(toys.random(50, 32))), ops.RMSNorm(toys.random(32), 1e-5))
LOGITS = ops.Linear(HIDDEN, ops.Projection(toys.random(50, 32)))
BOTH = Graph({"logits": LOGITS, "embedding": ops.Slice(HIDDEN, 0, 8)})


def test_a_graph_can_end_in_a_vector():
    assert Graph({"embedding": HIDDEN}).evaluate(lambda node, _: node.width, "embedding") == 32


def test_the_memory_of_an_output_is_never_freed():
    freed = {value for values in BOTH.last_reads.values() for value in values}
    assert freed == {HIDDEN.x, HIDDEN.x.x}


@pytest.mark.parametrize("transform", [fusion.fuse, lambda graph: sharding.shard(graph, 1, 2)])
def test_a_pass_keeps_every_output(transform):
    graph = transform(BOTH)
    widths = {name: graph.evaluate(lambda node, _: node.width, name) for name in graph.outputs}
    assert widths == {"logits": 50, "embedding": 8}
