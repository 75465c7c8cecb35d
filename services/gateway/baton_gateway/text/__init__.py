"""Conversion between text and tokens: the tokenizer, the chat template and stop strings."""
