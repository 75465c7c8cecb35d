"""`LLM.embed` and `LLM.score`: `loading` reads the keywords, `text` tokenizes, and `pooler` runs calls."""
