"""Tensor parallelism: several processes that act as one worker. Rank 0 has the socket and the scheduler."""
