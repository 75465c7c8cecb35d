"""Plain torch: the definition that other back ends are tested against. Its bits may depend on the batch."""
