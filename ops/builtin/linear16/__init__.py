"""Linear16."""
