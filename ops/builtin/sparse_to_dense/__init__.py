"""SparseToDense."""
