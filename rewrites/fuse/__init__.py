"""Rules that replace standard nodes with a faster custom op."""
