# A model that needs both of two 16 GB cards, with vLLM in podman.
#   autotune run --config studies/2x16gb-podman.yaml
from: 2x16gb-podman.sh
objective: throughput
gpu: [0, 1]
budget: 2h

workload: chat
concurrency: 8
# One card cannot hold the weights, so there is no use in trying.
pin: [tensor-parallel-size]
# A setting that needs the memory may shorten the context this far.
min-context: 16K
