"""Triton's cache of compiled kernels, with a checksum beside each file.

Triton trusts any file that it finds, so a damaged one would break every start. Here it counts as a miss.
"""

import hashlib
import json
from pathlib import Path

from triton.runtime.cache import FileCacheManager


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


class CheckedKernelCache(FileCacheManager):  # type: ignore[misc]
    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path: str = super().put(data, filename, binary)
        super().put(_checksum(Path(path)), f"{filename}.sha256")
        return path

    def has_file(self, filename: str) -> bool:
        path = Path(self.cache_dir, filename)
        try:
            return Path(f"{path}.sha256").read_bytes() == _checksum(path)
        except OSError:
            return False

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Return the paths of one kernel's files by name, or None if any fails its checksum."""
        if (listing := self.get_file(f"__grp__{filename}")) is None:
            return None
        paths = {name: self.get_file(name) for name in json.loads(Path(listing).read_text())["child_paths"]}
        return paths if all(paths.values()) else None
