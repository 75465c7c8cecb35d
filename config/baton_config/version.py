"""The version, which the package's metadata is read from too."""

VERSION = "0.1.0"
