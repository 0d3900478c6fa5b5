"""Rules that pay only in a transformer, and so wait for a fused attention or softmax."""
