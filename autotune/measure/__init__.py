"""Workloads, the load client, statistics, the quality of answers, and the soak."""
