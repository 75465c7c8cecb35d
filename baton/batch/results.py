"""The output file, which is also the record of what has been done."""

import fcntl
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from baton_wire.settings import StartupError

_ROW_START = b'{"id":"batch_req_'


class _Row(msgspec.Struct):
    id: str
    error: dict[str, Any] | None


class Results:
    """Rows are appended as they come, each in one write, and put in the input's order at the end."""

    def __init__(self, file: BinaryIO, path: Path, ids: Sequence[str]):
        self._file = file
        self._path = path
        self._ids = ids
        self._places: dict[str, int] = {}
        self.failed = 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another run is writing {path}.") from None
        self._read_earlier_rows()

    def __contains__(self, row_id: str) -> bool:
        return row_id in self._places

    def __len__(self) -> int:
        return len(self._places)

    def _read_earlier_rows(self) -> None:
        wanted, place = set(self._ids), self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and _ROW_START.startswith(text[: len(_ROW_START)]):
                self._file.truncate(place)  # the write that was interrupted
                break
            try:
                row = msgspec.json.decode(text, type=_Row) if text.strip() else None
            except msgspec.DecodeError:
                raise self._foreign(f"line {number} is no result of a batch") from None
            if row and row.id in wanted and row.id not in self:
                self._note(row.id, place, row.error)
            elif row and row.id not in wanted and not row.error:  # an error's line may since have been mended
                raise self._foreign(f"line {number} answers another request, or comes from another model")
            place += len(text)

    def _foreign(self, cause: str) -> StartupError:
        return StartupError(f"Cannot resume {self._path}: {cause}. Delete it, or name another output file.")

    def _note(self, row_id: str, place: int, error: object) -> None:
        self._places[row_id] = place
        self.failed += error is not None

    def add(self, row: dict[str, Any]) -> None:
        place = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._file.flush()
        self._note(row["id"], place, row["error"])

    def put_in_order(self) -> None:
        ordered = self._path.with_name(f".{self._path.name}.ordered")
        with ordered.open("wb") as copy:
            for row_id in self._ids:
                self._file.seek(self._places[row_id])
                copy.write(self._file.readline())
            copy.flush()
            os.fsync(copy.fileno())
        ordered.chmod(self._path.stat().st_mode)
        ordered.replace(self._path)
