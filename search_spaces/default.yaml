# The space that `autotune run` searches unless told otherwise. docs/spaces.md has the format.
#
# It is cut to what the GPU, the checkpoint and the installed vLLM can use; `autotune plan` shows how.
# The launch's own value of each knob is always a candidate as well.
knobs:
  # Kernels for quantized linear layers. Native FP4 or FP8 usually wins in large batches, and
  # Marlin, which reads the weights only, often wins for one user.
  linear-backend:
    [auto, cutlass, marlin, flashinfer_cutlass, flashinfer_cutedsl, flashinfer_b12x, flashinfer_trtllm,
     flashinfer_cudnn, b12x, deep_gemm, machete, humming, triton]

  # Kernels for the experts of a mixture.
  moe-backend:
    [auto, cutlass, marlin, flashinfer_cutlass, flashinfer_trtllm, flashinfer_cutedsl, flashinfer_b12x,
     b12x, deep_gemm, humming, triton]

  attention-backend:
    [auto, FLASH_ATTN, FLASHINFER, TRITON_ATTN, B12X, FLASH_ATTN_MLA, FLASHMLA, FLASHINFER_MLA,
     CUTLASS_MLA, TRITON_MLA, TOKENSPEED_MLA, FLASHMLA_SPARSE, FLASH_ATTN_MLA_SPARSE, FLASH_ATTN_MLA_SPARSE_FA4,
     FLASHINFER_MLA_SPARSE, FLASHINFER_MLA_SPARSE_SM90, FLASHINFER_MLA_SPARSE_SM120, FLASHMLA_SPARSE_DSV4,
     FLASHINFER_MLA_SPARSE_DSV4]

  # 8 bits double the cache and round what it holds, so they are lossy, and win only if the answers stay close.
  kv-cache-dtype: [auto, fp8, int8_per_token_head]

  # Requests and tokens in one step. One boot screens many values of both.
  max-num-seqs: {min: 1, max: 1024, factor: 2}
  max-num-batched-tokens: {min: 256, max: 16384, factor: 2}

  # CUDA graphs: off, for which steps, and up to how many tokens. A step without a graph can take
  # several times as long, and each graph takes memory.
  enforce-eager: [false, true]
  compilation-config.cudagraph_mode:
    values: [FULL_AND_PIECEWISE, FULL_DECODE_ONLY, PIECEWISE]
    when: {enforce-eager: false}
  max-cudagraph-capture-size:
    # null is vLLM's own choice.
    values: [null, 16, 128, 512, 1024, 2048]
    when: {enforce-eager: false}

  # Several cards. A pipeline needs no fast link, and takes any number of them.
  tensor-parallel-size: [1, 2, 4, 8]
  pipeline-parallel-size: [1, 2, 3, 4]
  enable-expert-parallel:
    values: [false, true]
    when: {tensor-parallel-size: [2, 4, 8]}
  disable-custom-all-reduce:
    values: [false, true]
    when: {tensor-parallel-size: [2, 4, 8]}

  gpu-memory-utilization: [0.85, 0.9, 0.93, 0.95, 0.97]

  # Hybrid models. For null, vLLM takes FlashInfer where that runs.
  gdn-prefill-backend: [null, triton, cutedsl]
  # Their recurrent states take half the memory in 16 bits, which is lossy too.
  mamba-ssm-cache-dtype: [auto, float16]

  # Workloads that reuse prefixes. Caching costs a hybrid memory; offloading keeps so many GiB on the host.
  enable-prefix-caching: [true, false]
  kv-offloading-size: [null, 8]

  # These are tried first where the GPU is seen to wait for the host, and otherwise not at all.
  env.VLLM_USE_RUST_FRONTEND: [null, 1]
  async-scheduling-depth: [2, 4]
  stream-interval: [1, 4]
  api-server-count: [null, 2]

  # Under a latency limit, a long prompt should not take whole steps from short ones.
  long-prefill-token-threshold: [null, 512, 2048]

  env.VLLM_WSL2_ENABLE_PIN_MEMORY: [null, 1]
