"""KV offloading to disk: a second tier of the prefix cache, which workers share and which outlives them.

`cache` is what the engine calls. `reading` and `writing` decide, between steps, what to load and to save.
`folder` makes the file-system calls, and only ever on the background threads of `io_thread`.
"""
