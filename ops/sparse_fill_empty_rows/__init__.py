"""SparseFillEmptyRows."""
