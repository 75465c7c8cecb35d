"""A seeded run of mixed requests under faults, in which every answer and vector must keep its bits.

    python -m benchmarks.chaos --requests 2000 --faults 200

One gateway serves a LongRoPE model that sees images, its adapters and an embedder, with two workers of each
kind. Requests come from several tenants, at several priorities. The faults are kills, freezes, damaged
messages, silent links, heavy requests, clients that stop reading, and a shared KV disk that is slow or hangs.

The seed fixes the requests and the faults. What each fault hits depends on timing too.
"""
