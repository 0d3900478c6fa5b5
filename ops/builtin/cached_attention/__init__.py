"""CachedAttention."""
