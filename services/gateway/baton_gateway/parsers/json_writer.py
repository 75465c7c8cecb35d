"""Writes a call's arguments as JSON while they stream in. The result is valid wherever the model stops."""

import msgspec

from baton_gateway.parsers.reader import Sink

_INCOMPLETE = '{"incomplete":true}'


def as_json(text: str) -> str:
    return msgspec.json.encode(text).decode()


class JsonWriter:
    """Adds the commas and closing brackets itself, and holds a key back until its value begins."""

    def __init__(self, sink: Sink):
        self._sink = sink
        self.closers: list[str] = []  # the bracket that closes each open container, outermost first
        self.has_key = False  # a key is waiting for its value
        self._held: list[str] = []  # whitespace, and that key
        self._needs_comma = False
        self._is_in_string = False
        self._last_argument = ""  # the latest key of the outermost object, as JSON

    @property
    def expects_key(self) -> bool:
        return self.closers[-1:] == ["}"] and not self.has_key

    def space(self, text: str) -> None:
        """Keep the model's layout, as far as JSON allows it."""
        self._held.append("" if text.strip(" \t\r\n") else text)

    def key(self, key: str) -> None:
        self._held.append(f"{as_json(key)}:")
        self.has_key = True
        if len(self.closers) == 1:
            self._last_argument = as_json(key)

    def value(self, text: str) -> None:
        """Write a value, or the start of one, that is JSON already."""
        self._sink("," * self._needs_comma + "".join(self._held) + text)
        self._held.clear()
        self.has_key, self._needs_comma = False, True

    def open(self, bracket: str) -> None:
        self.value(bracket)
        self.closers.append("}" if bracket == "{" else "]")
        self._needs_comma = False

    def close(self) -> None:
        self._sink("".join(self._held) + self.closers.pop())
        self._held.clear()
        self._needs_comma = True

    def open_string(self) -> None:
        self.value('"')
        self._is_in_string = True

    def extend_string(self, text: str) -> None:
        self._sink(as_json(text)[1:-1])

    def close_string(self) -> None:
        self._sink('"')
        self._is_in_string = False

    def finish(self, *, is_whole: bool) -> None:
        """Close all that is open. If the model did not finish, mark the arguments so that no tool takes them.

        Closing alone would turn a cut `rm -r /tmp/x` into a valid `rm -r /`, and what was streamed cannot be
        taken back. So the last argument is written again, with a value that replaces the first when parsed.
        """
        if self._is_in_string:
            self.close_string()
        self._held.clear()
        while len(self.closers) > 1:
            self.close()
        if not is_whole and self.closers == ["}"]:
            self.value(f"{self._last_argument}:{_INCOMPLETE}" if self._last_argument else _INCOMPLETE[1:-1])
        if self.closers:
            self.close()
