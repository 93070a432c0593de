# The longest context for one user on one 32 GB card.
#   autotune run --config studies/32gb-context.yaml
model: Qwen/Qwen3-32B-AWQ
objective: context
gpu: 0
budget: 45m

# The card also drives a screen.
headroom: 1GiB
# Give up no more than a fifth of the speed for it.
min-speed: 0.8
