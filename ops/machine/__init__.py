"""What compiled kernels and the bridge that calls them agree on, and machine code itself."""
