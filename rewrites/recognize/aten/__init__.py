"""PyTorch operators that an exporter left in the graph. `table.py` says how to add one."""
