"""Workloads, the load client, statistics and the output check."""
