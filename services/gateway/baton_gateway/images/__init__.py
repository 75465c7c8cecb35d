"""Turns the images of a request into the pixels that workers take, and into tokens of its prompt."""
