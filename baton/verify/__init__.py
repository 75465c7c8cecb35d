"""`baton verify`: look for five known ways of giving wrong text, in any OpenAI-compatible server."""
