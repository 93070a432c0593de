"""The Optuna samplers of `--sampler`. Rules, repairs and screening serve them all."""
