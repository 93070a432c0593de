"""Benches, on which servers are booted and measured: local and Ray."""
