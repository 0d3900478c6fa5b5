"""Exports from PyTorch and Paddle: hooks that keep their meaning, and checks that they did."""
