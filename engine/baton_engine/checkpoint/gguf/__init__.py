"""A GGUF file as a model. Its header is turned once into a folder of the usual text files."""
