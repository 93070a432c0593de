"""`run --after`: in simulation, and through the real command against the fake server."""

import shlex
import sys

import pytest

from autotune.engine.causes import Cause
from autotune.engine.log import read_log
from autotune.search.earlier import REPAIRED_WINNER_REASON, WINNER_REASON
from autotune.study.setup.after import with_earlier
from autotune.study.setup.definition import define
from autotune.study.setup.spec import StudySpec
from autotune.study.storage.store import Store
from benchmarks.simulation.scenarios import INSTALL, SCENARIOS, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import UpgradedWorld, World
from tests.rig import SMALL_LOAD
from tests.study.test_released import restore

MOE = SCENARIOS["32 GB, NVFP4 MoE"]
NEWER = INSTALL.but(version="0.27.0")


def study(scenario, world, earlier=None, install=INSTALL, budget=1800, notices=None, **options):
    definition, problem = pose(scenario, 0, install, **options)
    problem = with_earlier(problem, earlier, [] if notices is None else notices) if earlier else problem
    return simulate_study(definition, problem, SimulatedWorker(world, 0), budget)


@pytest.fixture(scope="module")
def tight():
    """A study whose winner has an fp8 cache, however unsure its gain."""
    state = study(SCENARIOS["tight cache"], World(SCENARIOS["tight cache"], 0))
    verdict, lossy = state.progress.verdict, next(t for t in state.history.trials if "kv-cache-dtype" in t.settings)
    state.progress = state.progress.but(verdict=verdict.but(winner=lossy.number))
    return state


def test_the_winner_follows_the_baseline_at_once(tight):
    scenario = SCENARIOS["tight cache"]._replace(load=(96, 1024, 128, 96))
    state = study(scenario, World(scenario, 0), tight, budget=900)
    assert state.history.trials[1].settings == tight.best.settings
    assert state.history.boots[1].proposal.reason == WINNER_REASON
    assert state.problem.earlier.changes == ("another workload",) and state.problem.earlier.trials


def test_a_winner_whose_kernel_broke_is_tried_without_it(tight):
    scenario, others = SCENARIOS["tight cache"], {"kv-cache-dtype": "fp8", "max-num-seqs": 128}
    definition, problem = pose(scenario, 0, NEWER)
    earlier = with_earlier(problem, tight, []).earlier.but(winner=others | {"linear-backend": "marlin"})
    worker = SimulatedWorker(UpgradedWorld(scenario, 0, ("linear", "marlin")), 0)
    history = simulate_study(definition, problem.but(earlier=earlier), worker, 1500).history
    assert history.trials[1].failure and history.trials[2].settings == others
    assert history.boots[2].proposal.reason == REPAIRED_WINNER_REASON


def test_what_cannot_be_had_is_named_and_left_out(tight):
    scenario, notices = SCENARIOS["tight cache"], []
    problem = with_earlier(pose(scenario, 0, lossless=True)[1], tight, notices)
    assert tight.best.settings["kv-cache-dtype"] == "fp8" and "kv-cache-dtype" not in problem.earlier.winner
    assert any("without kv-cache-dtype=fp8" in notice and "--lossless" in notice for notice in notices)
    assert not any("kv-cache-dtype" in trial.settings for trial in problem.earlier.trials)


def test_of_another_model_only_the_winner_is_taken(tight):
    earlier = with_earlier(pose(MOE, 0)[1], tight, []).earlier
    assert earlier.winner and not earlier.trials and not earlier.correlation


def test_a_failure_is_tried_again_only_where_the_change_could_have_cured_it():
    options = {"tune": {"linear-backend": ["marlin", "cutlass"]}, "boot_each": True}
    broken = UpgradedWorld(MOE, 0, ("linear", "marlin"))

    def marlin(state):
        return [
            t.failure and t.failure.cause for t in state.history.trials if t.settings.get("linear-backend") == "marlin"
        ]

    first = study(MOE, broken, **options)
    assert marlin(first) == [Cause.UNSUPPORTED_BACKEND]
    assert marlin(study(MOE._replace(load=(8, 256, 64, 8)), broken, first, **options)) == []
    assert marlin(study(MOE, World(MOE, 0), first, NEWER, **options))[:1] == [None]


def test_a_kernel_whose_package_was_missing_is_tried_again():
    class Lacking(World):
        def refusal(self, config):
            missing = read_log("ModuleNotFoundError: No module named 'humming'\n").failure
            return missing if config.linear == "marlin" else None

        def boot(self, config):
            return self._boot(config)  # It keeps the log's own line, which names the package.

    scenario, tune = SCENARIOS["defaults are best"], {"linear-backend": ["auto", "marlin"]}
    earlier = study(scenario, Lacking(scenario, 0), tune=tune)
    assert earlier.history.trials[1].failure.cause is Cause.UNSUPPORTED_BACKEND
    assert not study(scenario, World(scenario, 0), earlier, tune=tune).history.trials[1].failure


@pytest.mark.slow
def test_a_flag_that_is_new_in_the_release_comes_early():
    scenario = SCENARIOS["defaults are best"]
    older = INSTALL.but(flags={name: flag for name, flag in INSTALL.flags.items() if name != "kv-cache-dtype"})
    earlier = study(scenario, World(scenario, 0), install=older)
    state = study(scenario, World(scenario, 0), earlier, NEWER, boot_each=True)  # Or a survey would be its look.
    searched = [boot.proposal.settings for boot in state.history.boots.values() if boot.searches]
    assert any("kv-cache-dtype" in settings for settings in searched[:3])


def test_each_option_replaces_its_part_of_the_earlier_study():
    options = {"objective": "latency", "slo": "ttft_p95<=2s", "pin": "dtype", "workload": "chat", "min_context": "4K"}
    earlier = define(StudySpec(model="m", args="--max-num-seqs 4", lossless=True, **options))[0]
    assert define(StudySpec(), earlier)[0] == earlier
    changed = define(StudySpec(concurrency=2, args="--dtype half"), earlier)[0]
    assert changed.launch.args == {"max-num-seqs": 4, "dtype": "half"} and changed.objective == earlier.objective
    assert changed.workload == earlier.workload.but(concurrency=2, requests=2)
    assert define(StudySpec(objective="throughput"), earlier)[0].objective.slos == ()
    assert define(StudySpec(model="other"), earlier)[0] == define(StudySpec(model="other"))[0]


@pytest.mark.slow
def test_the_printed_command_retunes_after_an_upgrade(rig):
    words = ["--tune", "enforce-eager=false", "--budget", "30s", "--", "--enforce-eager", "--disable-cascade-attn"]
    rig.run(*words)
    stored = {path: path.read_bytes() for path in (rig.folder / "study").rglob("*") if path.is_file()}
    rig.upgrade(without=["disable-cascade-attn"])
    command = shlex.split(rig.run(*words, code=2).stderr.splitlines()[-1])
    assert command == ["autotune", "run", "--after", "study"]
    assert "only read" in rig.call(*command[1:], "--out", "study", code=2).stderr
    said = rig.call(*command[1:], "--budget", "30s").stdout
    assert "Dropped --disable-cascade-attn" in said and "vLLM 0.27.0, was 0.26.0" in said
    assert "The earlier study's winner, here trial 1, now makes" in said
    assert {path: path.read_bytes() for path in stored} == stored
    [folder] = (rig.folder / "studies").iterdir()
    (rig.folder / "study").rename(rig.folder / "moved")
    assert "has finished" in rig.call("resume", folder).stdout


@pytest.mark.slow
def test_a_released_study_is_retuned_for_another_workload(rig):
    folder = restore(rig, "finished")
    stored = (folder / "study.db").read_bytes()
    rig.call("run", "--after", folder.name, "--concurrency", "2", "--requests", "2", "--trials", "2", "--out", "study")
    shown = rig.show()
    assert shown["trials"][1]["changes"] == {"enforce-eager": False} and shown["after"] == str(folder)
    assert "16 prompt and 16 output tokens, concurrency 2" in shown["workload"]
    assert (folder / "study.db").read_bytes() == stored


def test_another_command_for_vllm_is_pointed_to_the_earlier_study(rig):
    folder, other = restore(rig, "finished"), rig.folder / "bin/newer"
    other.symlink_to("vllm")
    words = ["run", "model", *SMALL_LOAD, "--vllm", other, "--out", folder]
    said = rig.call(*words, "--", "--enforce-eager", "--max-model-len", "2048", code=2).stderr
    assert f"autotune run --after {folder} --vllm {other}" in said


@pytest.mark.parametrize("space", [[], ["--space", "default"]])
@pytest.mark.slow
def test_the_printed_command_for_a_changed_launch_file_keeps_every_option(rig, space):
    (script := rig.folder / "serve.sh").write_text("vllm serve $1\n")
    options = [
        "--objective",
        "latency",
        "--lossless",
        "--pin",
        "max-num-seqs",
        "--slo",
        "ttft_p95<=9s",
        "--trials",
        "1",
    ]
    words = [
        "run",
        "--from",
        "serve.sh",
        "--var",
        "1=model",
        *SMALL_LOAD,
        *options,
        *space,
        "--out",
        "study",
        "--",
        "--seed",
        "3",
    ]
    rig.call(*words)
    script.write_text(f"{sys.executable} -m vllm.entrypoints.cli.main serve $1\n")
    command = shlex.split(rig.call(*words, code=2).stderr.splitlines()[-1])
    rig.call(*command[1:], *space, "--out", "next")
    before, after = (Store.open(rig.folder / name).definition() for name in ("study", "next"))
    assert after.launch == before.launch.but(command=(sys.executable, "-m", "vllm.entrypoints.cli.main"))
    assert after.but(launch=before.launch, source_launch=before.source_launch, after="", accepted_flags=()) == before
