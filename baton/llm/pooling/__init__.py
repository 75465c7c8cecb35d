"""`LLM.embed` and `LLM.score`: `loading` reads the keywords, and `pooler` runs the calls."""
