"""Tensor parallelism: several processes that are one worker. Rank 0 has the socket and the scheduler."""
