"""Rules that run once everything has fused, to keep the range that the original had."""
