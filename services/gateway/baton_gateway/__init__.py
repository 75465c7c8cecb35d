"""The gateway: OpenAI's API, text, and routing to workers."""
