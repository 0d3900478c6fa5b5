"""Products with constant weights, as Linear."""
