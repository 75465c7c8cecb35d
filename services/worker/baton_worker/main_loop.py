"""The main loop of a prefill or decode worker: serve the socket, step the engine, and wait for more work.

The worker's lock guards its engine and its socket too. While a step computes, a second thread takes the lock
and serves the socket. So a long step delays no heartbeat, and a short one pays for no switch of threads.
"""

import gc
import logging
import os
import signal
import threading
import time

from baton_engine.watchdog import Watchdog
from baton_worker.endpoint import Endpoint
from baton_worker.worker import Worker

logger = logging.getLogger(__name__)

_SOCKET_THREAD_SECONDS = 0.05
_HUNG_CHECKS = round(2.5 / _SOCKET_THREAD_SECONDS)  # with `SILENCE_SECONDS`, a hang is known within 10 s
_GC_THRESHOLD = 50_000  # more objects than a step makes, so that those die before any collection sees them


def run_worker(worker: Worker, endpoint: Endpoint) -> None:
    """Serve until SIGTERM, and then until the requests in hand have finished."""
    signal.signal(signal.SIGTERM, lambda *_: setattr(endpoint, "is_draining", True))
    watchdog = Watchdog(threading.current_thread())
    threading.Thread(target=_serve_during_steps, args=[worker, endpoint, watchdog], daemon=True).start()
    gc.freeze()  # or a full collection would walk all that was imported, and pause every stream
    gc.set_threshold(_GC_THRESHOLD)
    logger.info("Ready on %s", endpoint.address)
    # Two heartbeats give gateways time to hear of the drain, and what they sent meanwhile time to arrive.
    num_drained_heartbeats = 0
    while num_drained_heartbeats < 2:
        num_drained_heartbeats += endpoint.serve(worker)
        if not endpoint.is_draining or worker.has_requests():
            num_drained_heartbeats = 0
        endpoint.wait(worker.step())
    endpoint.close()  # the lock stays held, so the other thread never touches the closed socket
    logger.info("Drained")
    worker.close()


def _serve_during_steps(worker: Worker, endpoint: Endpoint, watchdog: Watchdog) -> None:
    """Run the second thread. It sends nothing while a step hangs, so that gateways fail over."""
    is_hung = False
    try:
        while True:
            time.sleep(_SOCKET_THREAD_SECONDS)
            with worker.lock:
                was_hung, is_hung = is_hung, not watchdog.is_making_progress(_HUNG_CHECKS)
                if not is_hung:
                    endpoint.serve(worker)
                elif not was_hung:
                    logger.warning("A step has stopped using the processor; silent until it moves again")
    except Exception:
        # Without this thread, the worker would look frozen in every long step.
        logger.exception("Failed while serving the socket")
        os._exit(1)
