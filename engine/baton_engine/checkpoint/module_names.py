"""Matches modules against a list in a quantization_config, such as `modules_to_not_convert`."""

import contextlib
import fnmatch
import re
from collections.abc import Iterable
from itertools import combinations


class ModuleNames:
    """A set of module names. An entry is `re:` and a regex, or consecutive dotted parts with wildcards.

    So `mlp.gate` matches every layer's router but not `mlp.gate_proj`, and `model.layers.1` does not match
    layer 10. The lists are used only to estimate sizes, so a malformed entry is skipped.
    """

    def __init__(self, entries: Iterable[object] = ()) -> None:
        self._plain: set[str] = set()  # not regexes, because a list may name thousands of experts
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
