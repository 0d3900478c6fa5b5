"""IntegerLinear."""
