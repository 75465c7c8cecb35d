"""What a format needs to know about the request while it reads calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from baton_gateway.parsers.schemas import Schema

_NAME = re.compile(r"\w[\w.:/-]*")


@dataclass(frozen=True)
class CallContext:
    schemas: Mapping[str, Schema]  # of the tools that were offered, by name
    ends: tuple[str, ...] = ()  # the tags that can follow a call
    only_offered: bool = False

    def in_doubt(self) -> "CallContext":
        """Return the context of a call that lacks some markup, so that only a known name makes it one."""
        return replace(self, only_offered=True)

    def tool_name(self, written: str) -> str | None:
        """Return the name of the tool that the model meant, or None if the text is not a call's name.

        A name that was not offered is passed on, so that the client can tell the model of its mistake.
        """
        if written in self.schemas:
            return written
        name = written.strip().strip("\"'")
        meant = name.removeprefix("functions.").lower()
        similar = [offered for offered in self.schemas if offered.lower() == meant]
        if len(similar) == 1:
            return similar[0]
        return name if name in self.schemas or (_NAME.fullmatch(name) and not self.only_offered) else None
