#!/usr/bin/env bash
# The launch that 2x16gb-podman.yaml tunes. autotune reads this file and never runs it.
podman run --rm --name llm \
  --device nvidia.com/gpu=all \
  --ipc host \
  -p 127.0.0.1:8000:8000 \
  -v ~/.cache/huggingface:/root/.cache/huggingface:z \
  -e NCCL_P2P_DISABLE=1 \
  docker.io/vllm/vllm-openai:latest \
  Qwen/Qwen3-32B-AWQ \
  --tensor-parallel-size 2 \
  --max-model-len 24576 \
  --enforce-eager
