"""Hooks that run while a framework exports a model, for faults that no later rewrite can see."""
