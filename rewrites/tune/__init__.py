"""Rules that pay only in a transformer, and so run only once some attention has fused."""
