"""The graph of ops that models are written in, and the back ends that run it."""
