import os
import subprocess
import sys

import pytest

from tests.paths import ROOT

_TESTS = """
import pytest

def test_skipped_inside(): pytest.skip("qemu is not installed")

@pytest.mark.skipif(True, reason="needs the right to make network namespaces")
def test_skipped_by_a_mark(): ...

@pytest.mark.skipif(True, reason="hardware: no GPU")
def test_skipped_for_hardware(): ...
"""


@pytest.mark.parametrize(("ci", "summary"), [("", "4 skipped"), ("true", "1 failed, 1 skipped, 2 errors")])
def test_in_ci_only_a_skip_for_hardware_stays_a_skip(tmp_path, ci, summary):
    (tmp_path / "test_tools.py").write_text(_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.skips", "--continue-on-collection-errors"]
    env = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(f"{summary} in "), done.stdout
