"""LoRA adapters: PEFT's files, the ops that a graph gains for them, and the matrices that those ops take."""
