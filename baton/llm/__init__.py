"""The Python API: the gateway's request handling and a decode worker in one process, with no sockets.

On the caller's thread, a call passes through `llm`, `generator` and `planning`. It then crosses to
`engine_thread`, where `call` feeds its prompts to the worker and `running_prompt` builds their results. The
calls of an embedder or a reranker go from `llm` to `pooler` instead.
"""
