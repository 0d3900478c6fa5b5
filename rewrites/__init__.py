"""The rewrite driver, its rules and its targets."""
