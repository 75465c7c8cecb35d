"""The HTTP layer: routes, request validation, and the conversion of tokens into responses."""
