"""Softmax and attention, matched by what they compute rather than by one spelling."""
