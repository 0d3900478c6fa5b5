"""A folder for each runtime, with all that we know of it. `../adapter.py` says what it holds."""
