"""Rules that replace a node which the target cannot run."""
