"""Vision towers: encoders that turn an image into the embeddings that replace its tokens in a prompt."""
