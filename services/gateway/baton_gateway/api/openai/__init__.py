"""OpenAI's routes: chat completions, completions and responses."""
