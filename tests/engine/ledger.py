"""A stand-in for a model that checks the engine's bookkeeping, and a device that is always late."""

from types import SimpleNamespace

from baton_engine.engine import Engine
from baton_engine.loaded_model import LoadedModel
from baton_engine.models.rope import RopeRegimes
from baton_engine.scheduler.budget import StepLimits
from baton_kernels.backend import BlockingLaunch
from baton_kernels.cache import CacheShape, FullAttentionSpec, RecurrentStateSpec, SlidingWindowSpec
from baton_kernels.step import SampledToken, StepResult

BLOCK = 4
FULL = FullAttentionSpec(1, 1, 16, 16)
CACHES = {
    "full": (FULL,),
    "window": (FULL, SlidingWindowSpec(2, 1, 16, 16, window=7)),
    "state": (FULL, RecurrentStateSpec(2, 1, 16)),
}


def mixed(history, token, rotation):
    return hash((history, token, rotation))


def next_token(history):
    """Mostly 0, so that texts repeat themselves and get drafts."""
    return int(history % 7 == 0)


def expected_output(prompt, length, rope):
    tokens = list(prompt)
    while len(tokens) < length:
        history, rotation = 0, rope.rotations.index(rope.regime(len(tokens)))
        for token in tokens:
            history = mixed(history, token, rotation)
        tokens.append(next_token(history))
    return tokens[len(prompt) :]


class Ledger:
    """Writes a hash of the tokens so far in place of KV and state, and checks it at every read."""

    balanced_rows, is_asynchronous = 64, False

    def __init__(self, shape, limits):
        self.steps = []  # the chunks of each
        self._shape, self._limits, self._stored = shape, limits, {}

    def launch(self, inputs, earlier=None):
        return BlockingLaunch(self, inputs)

    def run(self, chunks, draws):
        self.steps.append(chunks)
        assert len(chunks) <= self._limits.max_sequences and len(draws) <= self._limits.max_outputs
        assert sum(len(chunk.tokens) for chunk in chunks) <= self._limits.max_tokens
        histories = [history for chunk in chunks for history in self._compute(chunk)]
        picks = [
            SampledToken(next_token(history) if draw.forced is None else draw.forced, 0.0, ())
            for history, draw in zip(histories, draws, strict=True)
        ]
        return StepResult(picks, [False] * len(chunks))

    def _compute(self, chunk):
        start, stored, histories = chunk.position, self._stored, []
        history = 0
        for position in range(start):
            before, history_here = stored[chunk.blocks[position // BLOCK], position % BLOCK]
            assert before == history
            history = history_here
        assert not start or all(stored[block, "state"] == history for block in chunk.state)
        for position, token in enumerate(chunk.tokens, start):
            history = (entry := (history, mixed(history, token, chunk.rotation)))[1]
            stored[chunk.blocks[position // BLOCK], position % BLOCK] = entry
            for table, window in zip(self._shape.tables[1:], chunk.windows, strict=False):
                stored |= dict.fromkeys(self._places(table, window, position), entry)
                for seen in range(max(0, position - table.lookback), position):
                    in_full = stored[chunk.blocks[seen // BLOCK], seen % BLOCK]
                    assert [stored[place] for place in self._places(table, window, seen)] == [
                        in_full
                    ] * table.columns
            for _, blocks in filter(lambda save: save.at == position + 1 - start, chunk.saves):
                stored |= {(block, "state"): history for block in blocks}
            histories.append(history)
        return histories[len(histories) - chunk.outputs :]

    @staticmethod
    def _places(table, window, position):
        entry = position // BLOCK - window.at
        assert entry >= 0
        return [(block, position % BLOCK) for block in window.ids[entry * table.columns :][: table.columns]]

    def on_idle(self):
        pass

    def is_contended(self):
        return False

    def prepare_blocks(self, unused):
        return False


class Late:
    """An asynchronous runner that computes a step only when its result is wanted, like the slowest card."""

    balanced_rows, is_asynchronous = 64, True

    def __init__(self, runner, raises=lambda: False):
        self.num_carried_tokens, self.raises, self._runner = 0, raises, runner

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def launch(self, inputs, earlier=None):
        self.num_carried_tokens += (inputs.tokens < 0).sum()
        return LateLaunch(self, inputs, earlier)


class LateLaunch(BlockingLaunch):
    def __init__(self, runner, inputs, earlier):
        super().__init__(runner, inputs)
        self._earlier = earlier

    def sample(self, draws, indices):
        super().sample(draws, indices)
        if self._runner.raises():
            self._compute()  # the model was queued already, and moves each recurrent state on
            raise MemoryError

    def result(self):
        self._compute()
        if self._runner.raises():
            raise RuntimeError
        return self.done

    def _compute(self):
        tokens = self._inputs.tokens
        tokens[tokens < 0] = [self._earlier.done.sampled[~row].token for row in tokens[tokens < 0]]
        self.done, self._earlier = super().result(), None


def engine_of(blocks, limits=(8, 64, 8), cache="full", boundary=None, late=False, **options):
    """`limits` are those on a step's sequences, tokens and outputs."""
    shape, limits = CacheShape("float32", BLOCK, CACHES[cache]), StepLimits(*limits)
    rope = RopeRegimes(("short", "long"), 10**6, boundary) if boundary else RopeRegimes(("fixed",), 10**6)
    config = SimpleNamespace(vocabulary=1000)
    spec = SimpleNamespace(
        cache=shape, blocks=blocks, rope=rope, config=config, context_limit=blocks * BLOCK, is_mtp_head=False
    )
    runner, fingerprint = Ledger(shape, limits), SimpleNamespace(digest="ledger")
    return Engine(LoadedModel(spec, Late(runner) if late else runner, fingerprint, limits), **options)
