"""Patterns: descriptions of a few nodes, matched backwards from the last one."""
