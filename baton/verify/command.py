"""Runs the checks, or saves or compares answers, and prints a table of outcomes."""

import argparse
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator

from baton.flags import read
from baton.remote import Remote, RemoteError, RemoteSettings
from baton.table import table
from baton.verify import checks, images, saved
from baton.verify.checks import Outcome
from baton.verify.target import Target, Unsupported

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 900  # thousands of tokens of a large model on a CPU


def run_checks(target: Target, boundary: int) -> Iterator[tuple[str, Outcome]]:
    by_name: dict[str, Callable[[], Outcome]] = {
        "rope-crossing": lambda: checks.rope_crossing(target, boundary),
        "fp8-long-context": lambda: checks.fp8_long_context(target, boundary),
        "warm-cache-loop": lambda: checks.warm_cache_loop(target),
        "batch-drift": lambda: checks.batch_drift(target),
        "lost-prompt": lambda: checks.lost_prompt(target),
        "image-mixup": lambda: images.image_mixup(target),
    }
    for name, check in by_name.items():
        log.info("Checking %s", name)
        try:
            yield name, check()
        except Unsupported as reason:
            yield name, Outcome("skipped", str(reason))
        except RemoteError as error:
            yield name, Outcome("skipped" if error.is_refusal else "ERROR", str(error))


def run_verify(arguments: argparse.Namespace) -> None:
    remote = Remote(arguments.url, read(RemoteSettings, arguments).api_key, _TIMEOUT_SECONDS)
    target = Target(remote, arguments.model)
    if arguments.save is not None:
        saved.save(target, arguments.save)
    elif arguments.against is not None:
        _report(target, dict(saved.compare(target, arguments.against)))
    else:
        _report(target, dict(run_checks(target, arguments.boundary)))


def _report(target: Target, outcomes: dict[str, Outcome]) -> None:
    rows = [(name, each.result, each.difference, each.detail) for name, each in outcomes.items()]
    print(table([("CHECK", "RESULT", "FIRST DIFFERING TOKEN", "DETAIL"), *rows]))
    counts = Counter(each.result for each in outcomes.values())
    print(f"\n{target.model}: {', '.join(f'{count} {result}' for result, count in counts.items())}")
    if counts["FAILED"] or counts["ERROR"] or not counts["passed"]:  # skipping every check shows nothing
        sys.exit(1)
