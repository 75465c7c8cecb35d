"""Builds flags, `BATON_*` variables and help from the settings dataclasses, and reads them back."""

import argparse
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from baton_config.settings import Declaration, StartupError, byte_size

T = TypeVar("T")

_TRUE_WORDS, _FALSE_WORDS = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Flag:
    field: str
    default: Any
    declaration: Declaration

    @property
    def name(self) -> str:
        return "--" + self.field.replace("_", "-")

    @property
    def variable(self) -> str:
        return "BATON_" + self.field.upper()

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)

    @property
    def takes_several(self) -> bool:
        return isinstance(self.default, tuple)

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, f"--no-{self.name[2:]}") if self.is_switch else (self.name,)

    @property
    def help(self) -> str:
        if self.default in (None, "", ()):
            return self.declaration.help
        if self.is_switch:
            shown = "on" if self.default else "off"
        elif self.declaration.parse is byte_size and self.default % 2**20 == 0:
            shown = f"{self.default >> 30}GiB" if self.default % 2**30 == 0 else f"{self.default >> 20}MiB"
        else:
            shown = str(self.default)
        return f"{self.declaration.help} (default: {shown})"

    def parse(self, text: str, source: str) -> Any:
        """Read one value. `source` names the flag or variable that it came from, for errors."""
        choices = _TRUE_WORDS + _FALSE_WORDS if self.is_switch else self.declaration.choices
        if self.is_switch:
            text = text.lower()
        if choices and text not in choices:
            raise StartupError(f"{source}: expected one of {', '.join(choices)}, got {text!r}.")
        if self.declaration.secret and not text:
            # Usually an unset shell variable. Accepting it would silently leave the server open.
            raise StartupError(f"{source} is empty. Give it a value, or leave it out.")
        try:
            return text in _TRUE_WORDS if self.is_switch else self.declaration.parse(text)
        except ValueError as error:
            raise StartupError(f"{source}: {error}.") from None

    def parse_stored(self, given: Any) -> Any:
        """Read what argparse has stored for the flag."""
        if self.takes_several:
            return tuple(value for text in given for value in self.parse(text, self.name))
        return self.parse(str(given), self.name)


class LastValueWins(argparse.Action):
    """Stores a flag's value, and adds to `notices` if the flag was already given with another one."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: Any,
        name: str | None = None,
    ) -> None:
        if self.nargs == 0:  # a switch, whose second spelling is --no-...
            value = name == self.option_strings[0]
        given = vars(namespace).setdefault("given", {})
        if self.option_strings and given.setdefault(self.dest, value) != value:
            flag = "--" + self.dest.replace("_", "-")
            notice = f"{flag} was given more than once, with different values. Only the last one counts."
            vars(namespace).setdefault("notices", []).append(notice)
        setattr(namespace, self.dest, value)


def split_multiple_values(words: Sequence[str], flags: Iterable[Flag]) -> list[str]:
    """Rewrite `--api-key a b` as `--api-key=a --api-key=b`, but never take a trailing MODEL for a key."""
    names = {flag.name for flag in flags if flag.takes_several}
    has_model = any(
        re.match(r"--model(=|$)", word) or (place == 0 and not word.startswith("-"))
        for place, word in enumerate(words)
    )
    rest, rewritten = list(words), []
    while rest:
        word = rest.pop(0)
        name = word.replace("_", "-")
        if name not in names or not rest or rest[0].startswith("--"):
            rewritten.append(word)
            continue
        values = [rest[0], *takewhile(lambda value: not value.startswith("-"), rest[1:])]
        ends_in_adapter = name == "--lora-modules" and ("=" in values[-1] or values[-1].startswith("{"))
        if len(values) > 1 and not (has_model or ends_in_adapter):
            if "/" not in values[-1] and not Path(values[-1]).exists():
                raise StartupError(
                    f"The last word after {name} could be a value or MODEL. "
                    f"Put MODEL first, or repeat {name} for each value."
                )
            values.pop()
        rewritten += [f"{name}={value}" for value in values]
        del rest[: len(values)]
    return rewritten


def flags_of(*groups: type[Any]) -> Iterator[Flag]:
    """Yield each flag once, though two services may both declare it."""
    fields = {field.name: field for group in groups for field in dataclasses.fields(group)}
    for field in fields.values():
        if declaration := field.metadata.get("setting"):
            yield Flag(field.name, field.default, declaration)


def add_flags(parser: argparse.ArgumentParser, title: str, *groups: type[Any]) -> None:
    """Add a section of flags. Values stay text until `read`, so that `forward_flags` can pass them on."""
    section, earlier = parser.add_argument_group(title), {action.dest for action in parser._actions}
    for flag in (flag for flag in flags_of(*groups) if flag.field not in earlier):
        text, noun = flag.help.replace("%", "%%"), flag.field.rpartition("_")[2].upper()
        if flag.is_switch:
            section.add_argument(*flag.spellings, action=LastValueWins, nargs=0, help=text)
        elif flag.takes_several:
            section.add_argument(flag.name, action="append", metavar=noun.rstrip("S") + "...", help=text)
        else:
            section.add_argument(flag.name, metavar="|".join(flag.declaration.choices) or noun, help=text)


def variable_of(flag: Flag, arguments: argparse.Namespace) -> str:
    """Return the text of a flag's variable, unless that is meant for another of the command's models."""
    return (
        ""
        if flag.variable in getattr(arguments, "hidden_variables", ())
        else os.environ.get(flag.variable, "")
    )


def read(group: type[T], arguments: argparse.Namespace) -> T:
    """Build a settings dataclass from flags, then variables, then defaults. An empty variable is unset."""
    values = {}
    for flag in flags_of(group):
        if (given := getattr(arguments, flag.field)) is not None:
            values[flag.field] = flag.parse_stored(given)
        elif text := variable_of(flag, arguments):
            values[flag.field] = flag.parse(text, flag.variable)
    return group(**values)


def forward_flags(arguments: argparse.Namespace, *groups: type[Any]) -> tuple[list[str], dict[str, str]]:
    """Return the given flags as a child's arguments, and the secret ones as variables, which `ps` omits."""
    words, secrets = [], {}
    for flag in flags_of(*groups):
        if (given := getattr(arguments, flag.field)) is None:
            continue
        if flag.takes_several:
            given = json.dumps(flag.parse_stored(given))
        if flag.declaration.secret:
            secrets[flag.variable] = given
        elif flag.is_switch:
            words.append(flag.spellings[0 if given else 1])
        else:
            words.append(f"{flag.name}={given}")
    return words, secrets


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make argparse show a parser's own message, which it otherwise replaces with "invalid value"."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
