# Speculative decoding, on top of the launch as it is.
#
# A study with this knob sends natural text, since random tokens give a draft nothing to predict.
# Your own requests (--workload FILE) are better still.
knobs:
  speculative-config:
    - null
    # Drafts copied from earlier in the text: good for editing, quoting and code.
    - {method: ngram, num_speculative_tokens: 2, prompt_lookup_max: 4, prompt_lookup_min: 2}
    - {method: ngram, num_speculative_tokens: 5, prompt_lookup_max: 5, prompt_lookup_min: 3}
    # Drafts from the checkpoint's own prediction layers. Left out where it has none.
    - {method: mtp, num_speculative_tokens: 1}
    - {method: mtp, num_speculative_tokens: 2}
    - {method: mtp, num_speculative_tokens: 3}

  max-num-batched-tokens: [2048, 8192]
