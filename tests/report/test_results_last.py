"""An exported result is never lost, and says what it holds for."""

import pytest

from autotune.launch.read import read_launch

KERNELS = ["--tune", "enforce-eager=true,false", "--tune", "env.V=a,b,c"]


def files_of(rig):
    return {path.name: path.read_bytes() for path in (rig.folder / "study").iterdir() if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["sigkill", "steal_port", "crash"])
def test_a_machine_that_fails_every_boot_costs_three_boots_and_no_result(rig, fault):
    rig.run(*KERNELS, "--trials", "2", "--", "--enforce-eager")
    before, boots, best = files_of(rig), len(rig.boots()), rig.show()["best"]
    rig.fault(fault)
    assert "no setting is to blame" in rig.call("resume", "study", "--trials", "9", code=1).stderr
    assert len(rig.boots()) - boots == 3 and rig.show()["best"] == best
    assert all(files_of(rig)[name] == before[name] for name in ("best.yaml", "best.sh"))

    del rig.env["FAKE_FAULTS"]
    rig.call("resume", "study")
    assert {trial["changes"].get("env.V") for trial in rig.show()["trials"] if trial["score"]} >= set("abc")


@pytest.mark.slow
def test_a_baseline_that_fails_in_a_new_way_stops_soon_and_is_tried_again(rig):
    rig.fault("unknown")
    rig.run("--trials", "1", code=1)
    assert len(rig.boots()) <= 3 and rig.show()["baseline"]["cause"] == "unknown"
    del rig.env["FAKE_FAULTS"]
    rig.run("--trials", "1")
    assert rig.show()["best"]["changes"] == {}


@pytest.mark.slow
def test_no_output_option_and_no_reading_command_changes_a_study(rig):
    rig.run("--trials", "1")
    before = files_of(rig)
    (rig.folder / "link").symlink_to("study/study.db")
    (rig.folder / "hard").hardlink_to(rig.folder / "study/study.db")
    for name in ("study/study.db", "link", "hard", "study/../study/best.yaml", "study/logs/boot-0.log"):
        assert "a study's own files" in rig.call("export", "study", "--force", "-o", name, code=2).stderr
    assert "a study's own files" in rig.call("report", "study", "-o", "study/study.db", code=2).stderr
    rig.show()
    rig.run("--trials", "1")
    assert files_of(rig) == before

    (rig.folder / "study/study.db").write_bytes(before["study.db"][:-100])
    assert "cut short" in rig.call("show", "study", code=2).stderr
    (rig.folder / "study/study.db").write_bytes(b"")
    assert "an empty one" in rig.call("show", "study", code=2).stderr and not files_of(rig)["study.db"]


@pytest.mark.slow
def test_an_edited_export_is_kept_and_a_new_winner_goes_beside_it(rig):
    words = ["--tune", "enforce-eager=true,false", "--", "--enforce-eager"]
    rig.env["FAKE_STEP"] = "0.008"  # The gain must outweigh the stalls of a busy host.
    rig.run("--trials", "1", *words)
    path = rig.folder / "study/best.yaml"
    path.write_text(edited := path.read_text() + "port: 9000\n")
    rig.run("--trials", "1", *words)
    done = rig.run("--trials", "2", *words)
    assert (
        path.read_text() == edited and "You may have edited" in done.stderr and "study/best-trial-1.yaml" in done.stdout
    )
    assert all(read_launch(rig.folder / "study" / name)[0].args == {} for name in ("best-trial-1.yaml", "best.sh"))


@pytest.mark.slow
def test_source_applies_to_the_file_as_it_is_now_or_refuses(rig):
    script = rig.folder / "serve.sh"
    script.write_text("vllm serve model --port 8000 --max-num-seqs 1\n")
    rig.run("--from", "serve.sh", "--tune", "max-num-seqs=8", "--", "--seed", "3")
    script.write_text("export A=1\nvllm serve model --host 127.0.0.1 --port 9000 --max-num-seqs 1\n")
    done = rig.call("export", "study", "--format", "source")
    assert done.stdout == "export A=1\nvllm serve model --host 127.0.0.1 --port 9000 --max-num-seqs 8 --seed 3\n"
    assert "untried: --port, --host, A" in done.stderr
    script.write_text("vllm serve model --port 8000 --max-num-seqs 2\n")
    assert "max-num-seqs changed" in rig.call("export", "study", "--format", "source", code=2).stderr


@pytest.mark.slow
def test_a_finished_study_notices_another_vllm_checkpoint_or_gpu(rig):
    rig.run("--trials", "1", "--", "--seed", "1", "--max-num-seqs", "8")
    again = ["--trials", "1", "--", "--max-num-seqs", "8", "--seed", "1"]
    assert "has finished" in rig.run(*again).stdout
    rig.set_model(rope_theta=5)
    assert "model changed" in rig.run(*again, code=2).stderr
    rig.set_model()
    rig.env["FAKE_GPU_NAMES"] = "Another GPU"
    assert "to Another GPU" in rig.call("resume", "study", code=2).stderr
    del rig.env["FAKE_GPU_NAMES"]

    rig.upgrade()
    assert "vLLM changed from 0.26.0 to 0.27.0" in rig.run(*again, code=2).stderr
