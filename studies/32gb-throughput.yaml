# Many users on one 32 GB card, such as an RTX 5090.
#   autotune run --config studies/32gb-throughput.yaml
model: nvidia/Qwen3-30B-A3B-NVFP4
objective: throughput
gpu: 0
budget: 1h

workload: chat
concurrency: 32
# Throughput counts only while people are not kept waiting.
slo: ["ttft_p95<=3s", "tpot_p95<=50ms"]

# The launch to start from. Its context is kept.
args:
  max-model-len: 32768
