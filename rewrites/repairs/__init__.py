"""Mending files that are a little invalid and have one right repair. See docs/repairs.md."""
