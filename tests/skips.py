"""A pytest plugin: with `CI` set, a skip is a failure, unless its reason is one that no setup can mend.

So a missing program, browser, emulator, module or right cannot hide a test from CI.
"""

import os

import pytest

_ALLOWED = ("hardware:", "not applicable:")  # how such a reason begins


def _fail_if_skipped(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(_ALLOWED):
            report.outcome = "failed"
            report.longrepr = f"With CI set, this test may not be skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
