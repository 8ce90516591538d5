"""One-shot models: where they come from, and how each kind is run."""
