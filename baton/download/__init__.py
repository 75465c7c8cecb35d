"""Turns MODEL into a local folder, downloading it if need be."""
