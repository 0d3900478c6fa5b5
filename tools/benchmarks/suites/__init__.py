"""One module for each suite. Its `tables()` yields the results."""
