# A large NVFP4 mixture of experts on a 96 GB card, such as an RTX PRO 6000, serving agents.
#   autotune run --config studies/96gb-nvfp4-moe.yaml
model: nvidia/Qwen3-Next-80B-A3B-Instruct-NVFP4
objective: throughput
gpu: 0
# There are many NVFP4 kernels, and FlashInfer builds each for minutes on first use.
budget: 4h

workload: agents
lossless: true

# With a tool parser, the soak tries tool calls too.
args: --max-model-len 131072 --enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes
env:
  # One compiler for each core can exhaust the host's memory.
  MAX_JOBS: 4
