"""Reading and writing graphs: inferred facts, patterns and the builder."""
