"""What decompositions and rules see of a graph: facts about values, and a builder."""
