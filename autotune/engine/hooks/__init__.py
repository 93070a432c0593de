"""Scripts that run in vLLM's interpreter. They import nothing from the tuner."""
