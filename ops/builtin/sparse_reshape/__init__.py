"""SparseReshape."""
