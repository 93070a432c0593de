"""The menu of a study of the context, and `resume --confirm`."""

import pytest

from autotune.report.depths import slow_at_depth
from autotune.report.menu import menu
from autotune.report.result import Result
from autotune.report.sacrifices import sacrifice_text
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

TUNE = ["--tune", "max-num-seqs=4,256", "--tune", "enforce-eager=true,false", "--", "--enforce-eager"]


class SlowAtDepth(World):
    def seconds(self, config, capacity, load, limits=None):
        with_fp8 = 3 if load[1] > 4000 else 0.8
        return super().seconds(config, capacity, load, limits) * (with_fp8 if config.fp8_cache else 1)


def simulated(name, world=World, **options):
    definition, problem = pose(SCENARIOS[name], 0, **options)
    return Result(simulate_study(definition, problem, SimulatedWorker(world(SCENARIOS[name], 0), 0), 3600))


def test_the_menu_has_a_long_launch_and_a_lossless_one_and_none_that_is_beaten():
    result = simulated("cannot boot", objective="context")
    longest, *others = offered = menu(result)
    assert result.best in offered and result.lossy(longest) and any(not result.lossy(trial) for trial in others)
    for trial in others:
        faster = result.figures(trial).single_stream > result.figures(longest).single_stream
        assert trial is result.best or faster or not result.lossy(trial)


def test_a_winner_that_is_much_slower_at_depth_says_so():
    options = {"tune": ["kv-cache-dtype=auto,fp8"]}
    result = simulated("tight cache", SlowAtDepth, **options)
    assert "At a depth of 8,192 tokens it is much slower" in slow_at_depth(result)
    assert "at a depth of 8,192 tokens (" in sacrifice_text(result, result.best)
    assert not slow_at_depth(simulated("tight cache", **options))


@pytest.mark.slow
def test_any_trial_can_be_confirmed_and_then_is_the_export(rig):
    rig.run(*TUNE)
    before = rig.show()
    other = next(t for t in before["trials"] if t["status"] == "complete" and not t["confirmed"] and t["number"])
    assert "because you chose it" in rig.call("resume", "study", "--confirm", other["number"]).stdout
    after = rig.show()
    assert (after["best"]["number"], after["reason"], after["best"]["confirmed"]) == (other["number"], "choice", True)
    assert len(after["trials"]) == len(before["trials"]) and after["boots"] == before["boots"] + 1
    assert f"# Trial {other['number']}:" in (rig.folder / "study/best.yaml").read_text()
    rig.call("resume", "study", "--confirm", 0)
    assert rig.show()["best"]["number"] == 0
    assert "no such trial" in rig.call("resume", "study", "--confirm", 99, code=2).stderr


@pytest.mark.slow
def test_a_chosen_trial_that_is_not_safe_leaves_the_export_as_it_was(rig):
    rig.run(*TUNE)
    before = rig.show()
    other = next(t for t in before["trials"] if t["status"] == "complete" and not t["confirmed"] and t["number"])
    rig.fault("crash_on_cancel")
    assert f"Trial {other['number']} failed" in rig.call("resume", "study", "--confirm", other["number"]).stdout
    assert rig.show()["best"]["number"] == before["best"]["number"]


def test_a_hitch_halfway_down_is_not_called_slowness_at_depth():
    class Hitch(World):
        def seconds(self, config, capacity, load, limits=None):
            with_fp8 = 3 if 4000 < load[1] < 4096 else 0.8
            return super().seconds(config, capacity, load, limits) * (with_fp8 if config.fp8_cache else 1)

    result = simulated("tight cache", Hitch, tune=["kv-cache-dtype=auto,fp8"])
    ours, theirs = (result.history.by_depth(trial)[4096].ttft_ms.p50 for trial in (result.best, result.reference))
    assert ours > 2 * theirs and not slow_at_depth(result)
