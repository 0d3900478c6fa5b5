"""Capture for both of PyTorch's exporters. Importing a module here imports torch."""
