"""Running models on a runtime in a process of its own, which may be in another environment."""
