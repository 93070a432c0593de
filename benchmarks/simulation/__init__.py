"""A simulated GPU, for benchmarking the search. The product sees it only through the worker interface."""
