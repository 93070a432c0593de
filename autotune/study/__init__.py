"""A study: its specification, store, loop and confirmation."""
