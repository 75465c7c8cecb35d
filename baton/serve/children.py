"""The processes that `baton serve` starts."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

from baton.serve import lifeline


class Child:
    """One `baton` service, which can be started again after it has ended."""

    def __init__(
        self, name: str, words: Sequence[str], variables: Mapping[str, str], *, silent: bool = False
    ) -> None:
        self.name = name
        self._output = subprocess.DEVNULL if silent else None
        self._words = words
        self._variables = variables
        self._fault = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the supervisor)
        self.start({})

    def start(self, variables: Mapping[str, str]) -> None:
        self._fault.seek(0)
        self._fault.truncate()
        ties = {lifeline.PARENT: str(os.getpid()), lifeline.FAULT_DESCRIPTOR: str(self._fault.fileno())}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", *self._words],  # -P: never import from the current folder
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            env={**os.environ, **self._variables, **variables, **ties},
            pass_fds=[self._fault.fileno()],
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which stops the others in order
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def found_another_model(self) -> bool:
        return self._process.poll() == lifeline.MODEL_CHANGED

    @property
    def has_reported(self) -> bool:
        """A fault that it would meet again."""
        return os.fstat(self._fault.fileno()).st_size > 0

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def cause_of_death(self) -> str:
        self._fault.seek(0)
        if message := self._fault.read():
            return message.decode(errors="replace")
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return f"The {self.name} was killed. If nobody did that, the machine may be out of memory."
        if code < 0:
            return f"The {self.name} ended on a signal: {signal.strsignal(-code)}."
        return f"The {self.name} exited with status {code}."
