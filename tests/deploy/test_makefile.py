"""Each target of the Makefile runs what its name says."""

import re
import subprocess

import pytest

from tests.paths import ROOT

TARGETS = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_has_one_recipe_and_those_of_tests_run_pytest(target):
    command = ["make", "--dry-run", "--always-make", target]
    planned = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "overriding recipe" not in planned.stderr and "Nothing to be done" not in planned.stdout
    assert ("pytest" in planned.stdout) == target.startswith("test")
