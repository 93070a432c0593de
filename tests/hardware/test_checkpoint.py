"""Reading a model's shape."""

import pytest

from autotune.hardware.checkpoint import describe_checkpoint


@pytest.mark.parametrize(
    ("config", "attention", "full_layers"),
    [
        ({"full_attention_interval": 4}, "hybrid", 3),
        ({"text_config": {"layer_types": ["sliding_attention", "full_attention"] * 6}}, "sliding", 6),
        ({"kv_lora_rank": 512}, "mla", 12),
        ({"sliding_window": 4096, "use_sliding_window": False}, "full", 12),
    ],
)
def test_kinds_of_attention_are_told_apart(config, attention, full_layers):
    checkpoint = describe_checkpoint({"num_hidden_layers": 12, **config}, 0)
    assert (checkpoint.attention, checkpoint.full_layers) == (attention, full_layers)
