"""One file for each objective, named as its option."""
