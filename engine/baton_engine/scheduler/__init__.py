"""Decides which sequences hold blocks and what each step computes. It handles no tensors or sockets."""
