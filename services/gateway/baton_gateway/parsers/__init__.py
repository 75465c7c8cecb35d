"""Between a model's text and a structured reply: reasoning, tool calls and grammars."""
