"""Middleware that every request passes: the checks of origin, host and API key, and the format of errors."""
