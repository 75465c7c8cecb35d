"""The workers as the gateway sees them. Only tokens pass here, never text."""
