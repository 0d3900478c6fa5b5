"""Models as data: files, inputs, runners and comparison."""
