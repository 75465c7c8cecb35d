"""The child processes of `baton serve`, of `baton run-batch`, and of a worker with several ranks."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

from baton.serve import lifeline


class Child:
    """A `baton` subprocess that dies with this one, and that can be started again after it has exited."""

    def __init__(
        self, name: str, words: Sequence[str], variables: Mapping[str, str], *, no_stdout: bool = False
    ) -> None:
        self.name = name
        self._stdout = subprocess.DEVNULL if no_stdout else None
        self._words = words
        self._variables = variables
        self._fault_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it outlives restarts)
        self.start({})

    def start(self, variables: Mapping[str, str]) -> None:
        self._fault_file.seek(0)
        self._fault_file.truncate()
        descriptor = self._fault_file.fileno()
        link = {lifeline.PARENT: str(os.getpid()), lifeline.FAULT_DESCRIPTOR: str(descriptor)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", *self._words],  # -P: never import from the current folder
            stdin=subprocess.DEVNULL,
            stdout=self._stdout,
            env={**os.environ, **self._variables, **variables, **link},
            pass_fds=[descriptor],
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which stops the others in order
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def found_another_model(self) -> bool:
        return self._process.poll() == lifeline.MODEL_CHANGED

    @property
    def has_reported_fault(self) -> bool:
        """Whether it has reported a start-up error, which a restart would only repeat."""
        return os.fstat(self._fault_file.fileno()).st_size > 0

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def cause_of_death(self) -> str:
        self._fault_file.seek(0)
        if message := self._fault_file.read():
            return message.decode(errors="replace")
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return f"The {self.name} was killed. If nobody did that, the machine may be out of memory."
        if code < 0:
            return f"The {self.name} ended on a signal: {signal.strsignal(-code)}."
        return f"The {self.name} exited with status {code}."
