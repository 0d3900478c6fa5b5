"""What applies rules: the rule record, the driver, and the editing of the graph."""
