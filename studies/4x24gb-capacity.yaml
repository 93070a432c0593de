# How many users four 24 GB cards serve, as replicas or with the model split over them.
#   autotune run --config studies/4x24gb-capacity.yaml
model: Qwen/Qwen3-14B-FP8
objective: capacity
gpu: [0, 1, 2, 3]
budget: 2h

# The study finds the load itself, and takes the lengths from here.
workload: chat
slo: ["ttft_p95<=2s", "tpot_p95<=50ms"]

args:
  max-model-len: 16384
