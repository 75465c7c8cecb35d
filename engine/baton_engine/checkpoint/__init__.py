"""Reads a checkpoint: its config, its safetensors or GGUF files, and how its weights are quantized."""
