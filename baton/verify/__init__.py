"""`baton verify`: checks any OpenAI-compatible server for five known causes of silently wrong text."""
