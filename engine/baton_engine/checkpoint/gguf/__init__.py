"""Loads GGUF files, by translating the header once into a Hugging Face folder without weights."""
