"""The ops that come with opwright, a folder for each."""
