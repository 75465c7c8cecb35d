"""The lists of modules in a quantization_config, such as those that were left unquantized."""

import contextlib
import fnmatch
import re
from collections.abc import Iterable
from itertools import combinations


class ModuleNames:
    """An entry is a regular expression after `re:`, or else a run of a name's dotted parts, with wildcards.

    So `mlp.gate` covers every layer's router but no `mlp.gate_proj`, and `model.layers.1` covers that layer's
    modules but none of layer 10's. The lists only serve estimates, so an entry of no such form is skipped.
    """

    def __init__(self, entries: Iterable[object] = ()) -> None:
        self._plain: set[str] = set()  # apart, because a list may name thousands of experts one by one
        self._patterns: list[re.Pattern[str]] = []
        wildcards = []
        for entry in (entry for entry in entries if isinstance(entry, str)):
            if entry.startswith("re:"):
                with contextlib.suppress(re.error):
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
            elif "*" in entry:
                wildcards.append(fnmatch.translate(f"{entry.strip('.')}.*"))
            else:
                self._plain.add(entry.strip("."))
        self._wildcards = re.compile(rf"(?:^|\.)(?:{'|'.join(wildcards)})") if wildcards else None

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2))
        return bool(
            any(pattern.match(module) for pattern in self._patterns)
            or (self._wildcards and self._wildcards.search(f"{module}."))
            or (self._plain and not self._plain.isdisjoint(runs))
        )
