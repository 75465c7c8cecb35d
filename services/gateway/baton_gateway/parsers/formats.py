"""The tool-call formats, by the name that `--tool-call-parser` takes."""

from types import MappingProxyType

from baton_gateway.parsers import hermes, llama3_json, minimax_m2

TOOL_FORMATS = MappingProxyType(
    {
        "minimax_m2": minimax_m2.FORMAT,
        "hermes": hermes.FORMAT,
        "llama3_json": llama3_json.FORMAT,
    }
)


def detect_tool_format(template: str) -> str | None:
    return next((name for name, candidate in TOOL_FORMATS.items() if candidate.sign in template), None)
