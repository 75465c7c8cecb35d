"""The version of the installed package."""

import importlib.metadata
from functools import cache


@cache
def version() -> str:
    return importlib.metadata.version("baton-serve")
