"""Every file is replaced whole or not at all, and the user's own can always be had back."""

import os
import resource
import stat
import subprocess

import pytest

from autotune.writing import write_file

ORIGINAL = b'\xef\xbb\xbf# Mine\r\nSEQS=1\r\nvllm serve model --api-key sesame --max-num-seqs "$SEQS"  --swap-space 4'


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_file_keeps_its_mode_and_a_link_is_followed(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to("real")
    (tmp_path / f".real.draft-{2**22 + 1}-1").write_text("left by a process that was killed")
    write_file(link, "new")
    assert link.is_symlink() and (real.read_text(), mode(real)) == ("new", 0o640)
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]


@pytest.mark.slow
def test_the_users_file_survives_a_full_disk_and_trial_0_restores_it(rig):
    (script := rig.folder / "serve.sh").write_bytes(ORIGINAL)
    script.chmod(0o750)
    rig.run("--from", "serve.sh", "--tune", "max-num-seqs=4,8")
    over = ["export", "study", "--format", "source", "--force", "-o", "serve.sh"]

    full = rig.start(*over, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20)))
    assert "cannot be written" in full.communicate()[1] and full.returncode == 2
    assert script.read_bytes() == ORIGINAL and not list(rig.folder.glob("*serve.sh?*"))

    for trial in ("1", "2"):
        assert "Your edits" not in rig.call(*over, "--trial", trial).stderr
        assert b'"$SEQS"' not in script.read_bytes() and b"sesame" in script.read_bytes() and mode(script) == 0o750
    (backup,) = rig.folder.glob("serve.sh?*")
    assert (backup.read_bytes(), mode(backup)) == (ORIGINAL, 0o750)
    said = rig.call(*over, "--trial", "0").stderr
    assert "+++ rolled back" in said and "Warning" not in said
    assert script.read_bytes() == ORIGINAL

    rig.call(*over)
    script.write_bytes(edited := script.read_bytes().replace(b"model", b"model --port 9000"))
    assert "untried: --port." in rig.call(*over, "--trial", "0").stderr
    assert b"--port 9000" in script.read_bytes() and b'--max-num-seqs "1"' in script.read_bytes()
    assert {path.read_bytes() for path in rig.folder.glob("serve.sh?*")} == {ORIGINAL, edited}


def test_a_destination_is_checked_before_the_work(rig):
    assert "cannot be written" in rig.call("record", "--url", "127.0.0.1:1", "-o", "none/w.jsonl", code=2).stderr
    (rig.folder / "file").touch()
    assert "cannot be written" in rig.call("run", "model", "--out", "file/study", code=2).stderr
    assert not (rig.folder / "home/.cache").exists()


@pytest.mark.slow
def test_an_export_can_go_to_a_device(rig):
    rig.run("--trials", "1")
    assert "model:" in rig.start("export", "study", "-o", "/dev/stdout", stderr=subprocess.DEVNULL).communicate()[0]
