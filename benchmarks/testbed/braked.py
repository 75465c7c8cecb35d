"""The `baton` command, with a brake on a worker's steps that a test can pull, and a disk that it can slow.

A tiny model is so quick that, without the brake, a fault would miss the moment that it is meant for.
"""

import builtins
import io
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = "_BRAKES"
OPEN_FILES = "_OPEN_FILES"  # the soft and the hard limit
LAUNCHER = (__file__,)
POISON = [3, 3, 3]  # a worker dies of a prompt that starts so


class Brake:
    def __init__(self, folder: Path | str, pid: int) -> None:
        self._order = Path(folder, f"{pid}.order")
        self._held = Path(folder, f"{pid}.held")
        self._pipe = Path(folder, f"{pid}.pipe")
        self._steps = 0
        self.output = 0  # the most output tokens of any sequence in the worker's step

    def slow(self, after: int = 0, output: int = 0) -> None:
        """Let that many steps and tokens pass, and make the next step compute until it is released."""
        draft = self._order.with_suffix(".draft")
        draft.write_text(f"{after} {output}")
        draft.replace(self._order)

    def hang(self) -> None:
        """Make the next step block for good."""
        os.mkfifo(self._pipe)
        self.slow()

    def release(self) -> None:
        self._order.unlink(missing_ok=True)

    def holds(self) -> bool:
        return self._held.exists()

    def obey(self) -> None:
        """Hold the worker's current step if the brake is pulled."""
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


class FaultyDisk:
    """A folder on which each file-system call can be made to take 50 ms, or to hang.

    Its state is a file beside it, so a test controls it for every worker that has called `install`.
    """

    def __init__(self, folder: Path | str) -> None:
        self.root = Path(folder, "disk")
        self._state = Path(folder, "state-of-disk")
        self._log = Path(folder, "main-thread-calls")

    def set(self, state: str) -> None:
        """Make the disk "healthy", "slow", "hung" (until the state changes) or "dead" (for good)."""
        draft = self._state.with_suffix(".draft")
        draft.write_text(state)
        draft.replace(self._state)

    def main_thread_calls(self) -> list[str]:
        return self._log.read_text().split() if self._log.exists() else []

    def install(self, patch: Callable[[object, str, object], None] = setattr) -> None:
        names = "access chmod listdir lstat mkdir open remove rename replace scandir stat unlink utime"
        for module, name in [(builtins, "open"), (io, "open"), *((os, name) for name in names.split())]:
            patch(module, name, self._delayed(getattr(module, name)))

    def _delayed(self, call: Callable[..., object]) -> Callable[..., object]:
        def delayed(*arguments: object, **options: object) -> object:
            if arguments and str(arguments[0]).startswith(str(self.root)):
                self._delay(call.__name__)
            return call(*arguments, **options)

        return delayed

    def _delay(self, name: str) -> None:
        if threading.current_thread() is threading.main_thread():
            with self._log.open("a") as log:
                print(name, file=log)
        while (state := self._state.read_text() if self._state.exists() else "healthy") == "hung":
            time.sleep(0.05)
        if state == "dead":
            threading.Event().wait()
        elif state == "slow":
            time.sleep(0.05)


def main() -> None:
    from baton import cli
    from baton_engine.step import ScheduledStep
    from baton_kernels.cpu.runner import CpuRunner

    if limits := os.environ.get(OPEN_FILES):
        soft, hard = map(int, limits.split())
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    if any(word.startswith("--kv-disk-cache") for word in sys.argv):
        FaultyDisk(os.environ[FOLDER]).install()
    brake = Brake(os.environ[FOLDER], os.getpid())

    def prepare_inputs(step: ScheduledStep) -> Any:
        if any(sequence.tokens.between(0, 3) == POISON for sequence in step.sequences):
            os._exit(1)
        brake.output = max(len(sequence.output) for sequence in step.sequences)
        return usual_inputs(step)

    def run(runner: CpuRunner, *inputs: Any) -> Any:
        brake.obey()
        return usual_run(runner, *inputs)

    usual_inputs, ScheduledStep.prepare_inputs = ScheduledStep.prepare_inputs, prepare_inputs  # type: ignore
    usual_run, CpuRunner.run = CpuRunner.run, run  # type: ignore
    cli.main()


if __name__ == "__main__":
    main()
