"""Llama 3: a reply that is nothing but `{"name": "f", "parameters": {...}}`, or several of those."""

from baton_gateway.parsers.tools import ToolFormat

FORMAT = ToolFormat(
    names=("llama3_json",),
    signature="ipython",
    openings=(),
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    between="\n",
    allows_bare=True,
)
