"""Generating inputs that a model accepts and that exercise it."""
