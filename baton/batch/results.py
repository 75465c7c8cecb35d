"""A batch's output file, which is also the record from which an interrupted run resumes."""

import codecs
import fcntl
import os
import stat
from collections.abc import Sequence
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.batch.lines import BatchLine
from baton_config.settings import StartupError

_ROW_START = b'{"id":"batch_req_'


class _ResponseBody(msgspec.Struct):
    model: str = ""
    system_fingerprint: str = "none"


class _Response(msgspec.Struct):
    body: _ResponseBody


class _Row(msgspec.Struct):
    id: str
    error: dict[str, Any] | None
    response: _Response | None = None


class _ByteRange(NamedTuple):
    """A range of bytes in the file. A row's span leaves out its line ending."""

    start: int
    size: int


class Results:
    """Appends rows as their requests finish, and puts them in the input's order at the end.

    An earlier run's answers count as done, and its failed rows do not. Only `resume` begins to change the
    file, so a run that is refused leaves it as it was.
    """

    def __init__(self, file: FileIO, path: Path, lines: Sequence[BatchLine], model: str):
        self._file = file
        self._path = path
        self._lines = lines
        self._rows: dict[str, _ByteRange] = {}
        self._stale: list[_ByteRange] = []  # whole lines that hold a failed or a repeated row
        self.earlier_fingerprints: set[str] = set()
        self.num_failed = 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another run is writing {path}.") from None
        self._read_earlier_rows(model)

    def __contains__(self, row_id: str) -> bool:
        return row_id in self._rows

    def __len__(self) -> int:
        return len(self._rows)

    def _read_earlier_rows(self, model: str) -> None:
        line_ids, end = {line.id: line.id for line in self._lines}, 0
        with self._path.open("rb") as file:
            for number, whole in enumerate(file, 1):
                start, end = end, end + len(whole)
                if not (text := whole.removeprefix(codecs.BOM_UTF8).strip()):
                    continue
                try:
                    row = msgspec.json.decode(text, type=_Row)
                except ValueError:
                    is_unfinished = b"\n" not in whole and b"\r" not in whole
                    if is_unfinished and _ROW_START.startswith(text[: len(_ROW_START)]):
                        break  # the earlier run was killed while it wrote this row
                    raise self._cannot_resume(f"line {number} is no result of a batch") from None
                if row.error:
                    self._stale.append(_ByteRange(start, len(whole)))
                    continue
                body = row.response.body if row.response else _ResponseBody()
                if row.id not in line_ids:  # an older file has the model's name in its ids
                    names = {model, body.model}
                    line_ids |= {line.id_with_model(name): line.id for name in names for line in self._lines}
                if (line_id := line_ids.get(row.id)) is None:
                    raise self._cannot_resume(f"line {number} answers a request that the input does not have")
                undated = body.system_fingerprint.partition("-")[0]  # a chat template may add a date
                self.earlier_fingerprints.add(undated)
                if line_id in self:
                    self._stale.append(_ByteRange(start, len(whole)))
                else:
                    self._rows[line_id] = _ByteRange(start + whole.index(text), len(text))

    def _cannot_resume(self, cause: str) -> StartupError:
        return StartupError(f"Cannot resume {self._path}: {cause}. Delete it, or name another output file.")

    def resume(self) -> None:
        """Erase all but the earlier run's answers, in place, since the disk may have no room for a copy."""
        end = sum(max(self._rows.values(), default=()))
        for line in self._stale:
            if line.start < end:
                self._write(line.start, b" " * line.size)  # JSON allows spaces before the next row
        if end:
            self._write(end, b"\n")
        self._file.truncate(end + 1 if end else 0)

    def _write(self, start: int, data: bytes) -> None:
        self._file.seek(start)
        while data:
            data = data[self._file.write(data) :]

    def add(self, row: dict[str, Any]) -> None:
        start, text = self._file.seek(0, os.SEEK_END), msgspec.json.encode(row)
        try:
            self._write(start, text + b"\n")
        except OSError:
            self._file.truncate(start)
            raise
        self._rows[row["id"]] = _ByteRange(start, len(text))
        self.num_failed += row["error"] is not None

    def put_in_order(self) -> None:
        """Replace the file with an ordered copy, so that no interruption can lose a row."""
        spans, status = [self._rows[line.id] for line in self._lines], os.fstat(self._file.fileno())
        ordered = self._path.with_name(f".{self._path.name}.ordered")
        ordered.unlink(missing_ok=True)  # a killed run may have left it
        if spans == sorted(spans) and sum(span.size + 1 for span in spans) == status.st_size:
            return
        try:
            ordered.touch(0o600, exist_ok=False)
            with ordered.open("wb") as copy:
                for span in spans:
                    copy.write(os.pread(self._file.fileno(), span.size, span.start) + b"\n")
                copy.flush()
                os.fsync(copy.fileno())
            ordered.chmod(stat.S_IMODE(status.st_mode))
            ordered.replace(self._path)
        except OSError as error:
            raise StartupError(
                f"All {len(spans):,} rows are in {self._path}, but not in the input's order. Ordering them "
                f"needs a second copy in that folder: {error.strerror}. Match them by custom_id, or make "
                "room and run the same command again."
            ) from None
        finally:
            ordered.unlink(missing_ok=True)
