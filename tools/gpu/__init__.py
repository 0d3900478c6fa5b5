"""Checking and timing the CUDA kernels, on a GPU or on a stand-in for its driver."""
