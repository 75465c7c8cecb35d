"""vLLM's path to `LoRARequest`: `from baton.lora.request import LoRARequest`."""
