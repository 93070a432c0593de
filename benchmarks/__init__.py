"""Benchmarks, one command each. docs/benchmarks.md has their figures and method."""
