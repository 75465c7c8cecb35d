"""The dashboard that is served at `/`."""
