"""Runs pooling models, which turn a whole sequence into one vector or one score: embedders and rerankers.

`task` decides what a folder's model does, `spec` traces it, `loader` puts it on a device, `engine` runs its
steps, and `vectors` finishes its results on the host.
"""
