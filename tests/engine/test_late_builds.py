import pytest

from autotune.engine.late_builds import count_builds

LOG = """
WARNING 01-04 08:32:25 [jit_monitor.py:143] Triton kernel JIT compilation during inference: fused_moe_kernel. This
WARNING 01-04 08:32:25 [jit_monitor.py:143] CuTeDSL JIT compilation during inference: FlashAttentionForwardSm90. This
INFO 01-04 08:32:26 [jit_monitor.py:87] Kernel JIT monitor activated; monitored JIT compilations during inference will
"""


@pytest.mark.parametrize(("counted", "builds"), [(None, 2), ("", 1), ("...", 4)])
def test_a_triton_kernel_in_the_log_counts_only_where_no_counter_tells_whether_it_came_from_disk(
    tmp_path, counted, builds
):
    (log := tmp_path / "log").write_text(LOG)
    if counted:
        (tmp_path / "builds").write_text(counted)
    assert count_builds(log, None if counted is None else tmp_path / "builds") == builds
