"""The subset of bash that launch files are read in. docs/containers.md defines it."""
