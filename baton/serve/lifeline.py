"""The child's side of `children.Child`: it dies with its parent, and reports start-up errors to it."""

import ctypes
import os
import signal
import sys
import threading
import time

# These variables are private, so they are not BATON_* names.
PARENT = "_BATON_PARENT"
FAULT_DESCRIPTOR = "_BATON_FAULT_DESCRIPTOR"
MODEL_CHANGED = 3  # the exit status of a restarted worker that finds its model's files changed

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Make this process exit when its parent does. A parent that gets SIGKILL cannot stop its children."""
    if not (parent := int(os.environ.pop(PARENT, 0))):
        return
    if sys.platform == "linux":
        # The kernel's signal also kills a frozen process, in which a watching thread would not run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def report_fault(message: str) -> None:
    """Print an error, or pass it to the parent, which shows it once even if several children meet it."""
    if descriptor := os.environ.get(FAULT_DESCRIPTOR):
        os.write(int(descriptor), message.encode(errors="replace"))
    else:
        print(f"baton: {message}", file=sys.stderr)
