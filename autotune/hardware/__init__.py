"""GPUs and model shapes."""
