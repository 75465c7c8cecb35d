"""Baton's version. The package's metadata reads it from here."""

VERSION = "0.1.0"
