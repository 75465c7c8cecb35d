"""What ties a service to the process that started it: it dies with that process, and tells it of a fault."""

import ctypes
import os
import signal
import sys
import threading
import time

# Private, so they are not BATON_* names.
PARENT = "_BATON_PARENT"
FAULT_DESCRIPTOR = "_BATON_FAULT_DESCRIPTOR"
MODEL_CHANGED = 3  # the exit status of a worker that it is no use restarting

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """A parent that gets SIGKILL cannot clean up, so each child sees to its own end."""
    parent = int(os.environ.pop(PARENT, 0))
    if not parent:
        return
    if sys.platform == "linux":
        # The kernel's signal also reaches a frozen process, which a thread of its own could not.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def report_fault(message: str) -> None:
    """Under `baton serve` several children meet the same fault, and the supervisor shows it once."""
    if descriptor := os.environ.get(FAULT_DESCRIPTOR):
        os.write(int(descriptor), message.encode(errors="replace"))
    else:
        print(f"baton: {message}", file=sys.stderr)
