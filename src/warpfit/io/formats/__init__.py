"""A file for each format of arrays."""
