"""Skipping the rows of a padded batch that cannot affect any output."""
