"""A pytest plugin that puts the native module of `make test-sanitized` in the place of the installed one."""

import importlib.util
import sys
from pathlib import Path

import baton_kernels.cpu

NAME = "baton_kernels.cpu._native"
assert NAME not in sys.modules, "the installed module came first"
(_file,) = (Path(__file__).parents[2] / "build" / "sanitized").glob("_native*.so")
_spec = importlib.util.spec_from_file_location(NAME, _file)
sys.modules[NAME] = baton_kernels.cpu._native = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[NAME])
