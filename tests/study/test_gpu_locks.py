"""One study to a GPU."""

import contextlib

import pytest

from autotune.errors import InputError
from autotune.hardware.gpus import Gpu
from autotune.study.setup import gpu_locks
from tests.rig import SMALL_LOAD, wait_for


@pytest.mark.slow
def test_a_second_study_is_refused_with_the_holder_until_that_is_killed(rig):
    rig.env["FAKE_BOOT"] = "600"
    with rig.start(*rig.run_words("--gpu", "0")) as first:
        try:
            wait_for(rig.boots)
            second = ["run", "model", "--gpu", "0", "--out", "other", "--trials", "1", *SMALL_LOAD]
            assert f"the study in {rig.folder}/study (process {first.pid})" in rig.call(*second, code=2).stderr
            rig.call("plan", "model", "--gpu", "0")
        finally:
            first.kill()
    rig.assert_nothing_is_left()
    del rig.env["FAKE_BOOT"]
    rig.call(*second)


def test_another_user_is_kept_out_by_the_device_file_and_takes_the_other_card(tmp_path, monkeypatch):
    cards = [Gpu(index=n, uuid=f"GPU-{n}", name="G", total_bytes=1, free_bytes=1, sm=90, driver="1") for n in range(2)]
    for card in cards:
        (tmp_path / f"nvidia{card.index}").touch()
    monkeypatch.setattr(gpu_locks, "device_file", lambda gpu: tmp_path / f"nvidia{gpu.index}")
    with contextlib.closing(gpu_locks.GpuLocks("a")) as ours, contextlib.closing(gpu_locks.GpuLocks("b")) as theirs:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ours"))
        assert ours.take(cards[:1], True, []) == cards[:1]
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "theirs"))
        with pytest.raises(InputError, match="GPU 0 is in use by a study of another user"):
            theirs.take(cards, True, [])
        assert theirs.take(cards, False, []) == cards[1:]
