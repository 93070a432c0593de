"""A launch as data, read from and written to users' files."""
