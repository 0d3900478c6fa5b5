"""Rules for nodes that a target objects to. Those here serve any op; the folders are by domain."""
