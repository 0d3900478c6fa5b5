"""SparseSegmentSum, SparseSegmentMean and SparseSegmentSqrtN."""
