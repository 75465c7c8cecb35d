"""Embedders and rerankers. `LLM.embed` and `LLM.score` share `text` and `processor` with the gateway.

`pipeline` takes a request through `routes` (its body and its reply), `processor` and `text` (its tokens), and
`dispatcher` (its workers). `model` holds what is read from the model's folder.
"""
