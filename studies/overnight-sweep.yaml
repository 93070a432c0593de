# Which checkpoint of one model should serve chat, and which should serve coding agents?
#   autotune sweep --config studies/overnight-sweep.yaml
# Quality is measured against the first model, so the most precise one comes first.
model: [Qwen/Qwen3-8B, Qwen/Qwen3-8B-FP8, Qwen/Qwen3-8B-AWQ]
workload: [chat, coding]
budget: 8h
wait: true
args: {max-model-len: 32768}
