"""Versions a cached result by the code that produced it, so that nobody has to remember to raise a number."""

import ast
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path


def code_digest(files: Iterable[Path]) -> str:
    """Hash the syntax trees of Python files, ignoring comments, docstrings and formatting."""
    return _digest(tuple(file.read_bytes() for file in files))


@functools.lru_cache(maxsize=16)  # every runner asks, and parsing takes longer than building a small one
def _digest(sources: tuple[bytes, ...]) -> str:
    trees = [_canonical(ast.parse(source)) for source in sources]
    return hashlib.sha256(ascii(trees).encode()).hexdigest()


def _canonical(node: object) -> object:
    """Convert a tree to plain data that is equal on every Python, which the text of `ast.dump` is not."""
    match node:
        case list():
            return [each for each in map(_canonical, node) if each != ()]
        case ast.Expr(ast.Constant(str())):  # a docstring
            return ()
        case ast.JoinedStr(parts):  # some versions pad an f-string with empty literals
            return "f-string", [_canonical(part) for part in parts if getattr(part, "value", None) != ""]
        case ast.AST():  # new versions add fields, which are empty in code that older versions can parse
            fields = {name: _canonical(value) for name, value in ast.iter_fields(node)}
            return type(node).__name__, sorted(item for item in fields.items() if item[1] not in (None, []))
    return node
