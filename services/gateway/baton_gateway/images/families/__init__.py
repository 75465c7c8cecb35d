"""For each family of models, the sizes and tokens that its processor in transformers gives an image.

Those processors import torch, which the gateway never does. The tests compare every family with its own.
"""
