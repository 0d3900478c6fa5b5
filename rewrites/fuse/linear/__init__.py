"""Products with constant weights, as LinearLayer."""
