"""Finds a Compose that is new enough for Baton's files."""

import functools
import os
import shutil
import subprocess

import pytest

from tests.paths import ROOT


@functools.cache
def compose_command():
    """The first Compose that can read the files. Debian's `docker-compose` is too old."""
    folders = [*os.get_exec_path(), ROOT / "build/tools/bin"]
    programs = filter(None, (shutil.which("docker-compose", path=folder) for folder in folders))
    plugin = [["docker", "compose"]] if shutil.which("docker") else []
    for command in (*plugin, *([program] for program in programs)):
        # Some builds give their version as "dev", so each is tried on the newest feature that the files use.
        words = [*command, "--file", "-", "config", "--format", "json"]
        sample = b"{name: sample, services: {}, configs: {key: {content: text}}}"
        if subprocess.run(words, input=sample, capture_output=True).stdout.startswith(b"{"):
            return command
    pytest.skip("Compose 2.23.1 or newer is not installed")
