"""Makes the CPU runner raise in the steps of certain prompts.

A worker starts its own ranks, so a test reaches them all by making this file their `sitecustomize`.
"""

import os

from baton_kernels.cpu.runner import CpuRunner

# The first token of a prompt, and where its step raises.
ON_ALL_RANKS, BEFORE_THE_MODEL, IN_A_DRAW, ON_RANK_1, INSIDE_THE_MODEL = range(3, 8)


def install():
    usual_run, rank = CpuRunner.run, int(os.environ.get("_BATON_LOCAL_RANK", 0))

    def run(runner, chunks, draws):
        firsts = {chunk.tokens[0] for chunk in chunks if chunk.position == 0}
        if ON_ALL_RANKS in firsts or (ON_RANK_1 if rank else BEFORE_THE_MODEL) in firsts:
            raise RuntimeError("planted")
        if IN_A_DRAW in firsts:  # the sampler refuses this, after the model has run
            draws = [draw._replace(biased=[2**30], biases=[1.0]) for draw in draws]
        if INSIDE_THE_MODEL in firsts and rank:
            gather = runner._program.all_gather
            runner._program.all_gather = lambda index, rows: 1 / 0 if index else gather(index, rows)
        return usual_run(runner, chunks, draws)

    CpuRunner.run = run


if __name__ == "sitecustomize":
    install()
