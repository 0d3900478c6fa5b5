"""Pictures of what an op does, and the reference pages that show them."""
