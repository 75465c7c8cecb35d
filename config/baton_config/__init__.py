"""What every process reads at start-up: its settings, and a model's config and vocabulary."""
