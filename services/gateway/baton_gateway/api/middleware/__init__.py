"""What every HTTP request passes first: the checks of origin, host and key, and one shape for errors."""
