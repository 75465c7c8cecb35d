"""Parsers that split a model's text into reasoning, content and tool calls, and the grammars of those."""
