"""The `baton` command, with a brake on a worker's steps that a test can pull.

A tiny model is so quick that a fault would otherwise miss the moment that it is meant for.
"""

import contextlib
import os
import resource
import sys
from pathlib import Path

FOLDER = "_BRAKES"
OPEN_FILES = "_OPEN_FILES"  # the soft and the hard limit
LAUNCHER = (__file__,)
POISON = [3, 3, 3]  # a worker dies of a prompt that starts so


class Brake:
    def __init__(self, folder, pid):
        self._order = Path(folder, f"{pid}.order")
        self._held = Path(folder, f"{pid}.held")
        self._pipe = Path(folder, f"{pid}.pipe")
        self._steps = 0
        self.output = 0  # of the longest sequence in the worker's step

    def slow(self, after=0, output=0):
        """Let that many steps and tokens pass, and make the next step compute until it is released."""
        draft = self._order.with_suffix(".draft")
        draft.write_text(f"{after} {output}")
        draft.replace(self._order)

    def hang(self):
        """Make the next step block for good."""
        os.mkfifo(self._pipe)
        self.slow()

    def release(self):
        self._order.unlink(missing_ok=True)

    def holds(self):
        return self._held.exists()

    def obey(self):
        """Called by the worker, in each step."""
        try:
            steps, output = map(int, self._order.read_text().split())
        except FileNotFoundError:
            self._steps = 0
            return
        self._steps += 1
        if self._steps > steps and self.output >= output:
            self._held.touch()
            if self._pipe.exists():
                self._pipe.read_bytes()  # nobody ever writes
            while self._order.exists():
                pass
            self._steps = 0
            self._held.unlink()


def main():
    from baton import cli
    from baton_engine.engine import Engine
    from baton_wire.endpoint import Endpoint

    if limits := os.environ.get(OPEN_FILES):
        resource.setrlimit(resource.RLIMIT_NOFILE, tuple(map(int, limits.split())))
    brake, computing = Brake(os.environ[FOLDER], os.getpid()), Endpoint.computing

    @contextlib.contextmanager
    def braked(endpoint):
        with computing(endpoint):
            brake.obey()
            yield

    def step(engine, plan, computing):
        if any(work.sequence.tokens(0, 3) == POISON for work in plan):
            os._exit(1)
        brake.output = max(len(work.sequence.output) for work in plan)
        return usual_step(engine, plan, computing)

    usual_step, Engine.step, Endpoint.computing = Engine.step, step, braked
    sys.exit(cli.main())


if __name__ == "__main__":
    main()
