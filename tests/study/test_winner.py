"""The rule that names the winner, and the studies whose winner was once wrong. On the simulated clock."""

import math
from pathlib import Path

import pytest
from scipy import stats

from autotune.measure.statistics import Gain, Noise, estimate_gain
from autotune.report.best_files import write_best
from autotune.report.result import Result
from autotune.report.tables import as_json
from autotune.study.verdict import Baseline, Finding, name_winner
from benchmarks.simulation.scenarios import DENSE_8B, RTX_4090, RTX_5060_TI, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, resume_simulated, simulate_study
from benchmarks.simulation.world import World
from tests.study.test_budget import LONG_8B
from tests.study.test_verdict import MARLIN, SCENARIO, ScriptedBench, study, text_of

PROVED = Gain(ratio=1.3, low=1.2, high=1.4, chance=0.999, boots=2)
LIKELY = Gain(ratio=1.1, low=0.98, high=1.23, chance=0.95, boots=2)
UNSURE = Gain(ratio=1.04, low=0.9, high=1.2, chance=0.7, boots=2)
NONE = Gain(ratio=1, low=0.97, high=1.03, chance=0.5, boots=4)
OWN = Baseline(trial=0, safety="safe", is_own=True)
LONG_24GB = Scenario(RTX_4090, 1, LONG_8B._replace(checkpoint=LONG_8B.checkpoint.but(max_length=131_072)), "", ())


def safe(trial, gain, **over_rivals):
    rivals = {int(name[1:]): gain for name, gain in over_rivals.items()}
    return Finding(trial=trial, safety="safe", gain=gain, lossy=bool(rivals), rivals=list(rivals), over_rivals=rivals)


@pytest.mark.parametrize(
    ("baseline", "findings", "expected"),
    [
        (OWN, [safe(1, PROVED)], (1, "proved", "gain", None)),
        (OWN, [safe(1, LIKELY)], (1, "likely", "gain", None)),
        (OWN, [safe(1, UNSURE)], (0, "inconclusive", None, 1)),
        (OWN, [safe(1, NONE)], (0, "no_gain", None, None)),
        (OWN, [Finding(trial=1, safety="unchecked")], (0, "inconclusive", None, None)),
        (OWN, [Finding(trial=1, safety="failed"), safe(2, PROVED)], (2, "proved", "gain", None)),
        (OWN, [safe(1, LIKELY).but(lossy=True)], (0, "inconclusive", None, 1)),
        (OWN, [safe(1, LIKELY).but(lossy=True, exported=True)], (1, "likely", "gain", None)),
        (OWN, [safe(1, PROVED, t2=LIKELY), safe(2, PROVED)], (2, "proved", "gain", 1)),
        (OWN, [safe(1, PROVED, t2=LIKELY.but(low=1.005)), safe(2, PROVED)], (1, "likely", "gain", None)),
        (OWN, [safe(1, PROVED, t2=UNSURE), safe(2, PROVED)], (2, "proved", "gain", 1)),
        (OWN, [safe(1, PROVED, t2=NONE), safe(2, UNSURE)], (0, "inconclusive", None, 2)),
        (OWN, [safe(1, PROVED, t2=UNSURE), Finding(trial=2, safety="unchecked")], (0, "inconclusive", None, 1)),
        (
            OWN,
            [safe(1, PROVED, t2=UNSURE).but(exported=True), Finding(trial=2, safety="unchecked")],
            (1, "proved", "gain", None),
        ),
        (OWN, [safe(1, PROVED, t2=UNSURE).but(exported=True), safe(2, PROVED)], (2, "proved", "gain", 1)),
        (OWN, [safe(1, PROVED, t2=UNSURE).but(lossy=False), safe(2, UNSURE)], (1, "proved", "gain", None)),
        (OWN, [safe(1, PROVED, t2=UNSURE).but(lossy=False), safe(2, PROVED)], (2, "proved", "gain", 1)),
        (OWN.but(misses_limit="maybe"), [safe(1, PROVED)], (1, "proved", "gain", None)),
        (OWN.but(misses_limit="surely"), [safe(1, NONE)], (1, "proved", "limit", None)),
        (OWN.but(misses_limit="maybe"), [safe(1, NONE)], (1, "likely", "limit", None)),
        (OWN.but(misses_limit="surely"), [], (None, "no_gain", None, None)),
        (OWN.but(safety="failed"), [safe(1, NONE)], (1, "proved", "failure", None)),
        (OWN.but(safety="unchecked"), [], (0, "no_gain", None, None)),
        (OWN.but(safety="unchecked", is_own=False), [], (None, "inconclusive", None, None)),
        (OWN.but(safety="unchecked", is_own=False), [safe(1, UNSURE)], (1, "inconclusive", "failure", None)),
        (OWN.but(safety="unchecked", is_own=False), [safe(1, UNSURE).but(lossy=True)], (None, "inconclusive", None, 1)),
        (OWN.but(is_own=False), [safe(1, UNSURE)], (0, "inconclusive", None, 1)),
        (OWN.but(safety="failed"), [], (None, "inconclusive", None, None)),
        (OWN, [safe(1, PROVED).but(safety="failed")], (0, "no_gain", None, None)),
        (OWN, [safe(1, UNSURE.but(ratio=0.99, chance=0.45))], (0, "inconclusive", None, None)),
        (OWN, [safe(1, UNSURE), safe(2, UNSURE)], (0, "inconclusive", None, 1)),
    ],
)
def test_the_rule(baseline, findings, expected):
    verdict = name_winner(baseline, findings, searched_out=True)
    assert (verdict.winner, verdict.status, verdict.reason, verdict.candidate) == expected


@pytest.mark.parametrize(
    ("findings", "searched_out", "unsure", "needs_confirming"),
    [
        ([], True, False, False),
        ([], False, True, False),
        ([safe(1, PROVED)], False, False, False),
        ([safe(1, LIKELY)], True, True, True),
        ([safe(1, LIKELY).but(chosen=True)], True, False, False),
        ([safe(1, PROVED, t2=UNSURE), safe(2, PROVED)], True, True, True),
    ],
)
def test_a_verdict_knows_what_more_time_would_do(findings, searched_out, unsure, needs_confirming):
    verdict = name_winner(OWN, findings, searched_out)
    assert (verdict.unsure, verdict.needs_confirming) == (unsure, needs_confirming)


def test_the_interval_and_the_chance_are_of_one_distribution():
    noise = Noise(spread=0.04, freedom=2)
    ratio = math.exp(stats.t(2).ppf(0.9) * 0.04 * math.sqrt(2))
    assert estimate_gain([[ratio]], [[1]], noise).chance == pytest.approx(0.9)
    gain = estimate_gain([[1.1]] * 3, [[1]] * 3, noise)
    assert estimate_gain([[1.1 / gain.low]] * 3, [[1]] * 3, noise).chance == pytest.approx(0.975)


def test_each_look_widens_the_interval():
    noise = Noise(spread=0.04, freedom=1000)
    # These are Pocock's critical values for one, two and five looks.
    critical = [noise.margin(looks, looks) / (0.04 * math.sqrt(2 / looks)) for looks in (1, 2, 5)]
    assert critical == pytest.approx([1.96, 2.18, 2.41], abs=0.03)


def test_an_unsure_finalist_is_offered_until_it_is_settled(tmp_path):
    state, worker = study(1.3, 920, {"marlin": [1, 0.7, 1.2], "cutlass": [1, 1.25, 0.9]})
    write_best(Result(state), tmp_path)
    assert "marlin" in (tmp_path / "candidate.yaml").read_text() and (tmp_path / "candidate.sh").exists()
    assert "marlin\n" not in (tmp_path / "best.yaml").read_text()
    assert "with a chance of" in text_of(state) and as_json(Result(state), tmp_path)["candidate"]["number"] == 1
    write_best(Result(resume_simulated(state, worker, state.progress.verdict.settling_budget)), tmp_path)
    assert "marlin\n" in (tmp_path / "best.yaml").read_text() and not list(tmp_path.glob("candidate.*"))


class OnlyGraphsCount(World):
    def seconds(self, config, capacity, load, limits=None):
        return 2 if config.graphs else 6


@pytest.mark.parametrize(("sampler", "seed"), [("random", 3), ("random", 2), ("tpe", 2)])
def test_the_finalist_is_stripped_whatever_the_sampler_and_the_trials(sampler, seed):
    scenario = SCENARIO._replace(flags="--max-model-len 8192 --enforce-eager")
    worker = SimulatedWorker(OnlyGraphsCount(scenario, seed), seed, repeat_noise=0.01, boot_noise=0.005)
    state = simulate_study(*pose(scenario, seed, sampler=sampler), worker, 7200, trials=4)
    assert state.best.settings == {"enforce-eager": False}


class LuckyFp8(ScriptedBench):
    """The search sees fp8 at 1.2x, and plain boots see it at 0.93x."""

    def boot(self, order):
        booted = super().boot(order)
        if self._config.fp8_cache:
            self._luck /= 1.2 if order.live_limits or order.profile else 0.93
        return booted


@pytest.mark.parametrize("budget", [900, 1200, 7200])
def test_a_lossy_launch_is_not_exported_beside_a_faster_lossless_one(budget):
    worker = LuckyFp8(1.5)
    state = simulate_study(*pose(SCENARIO, 0, tune=MARLIN | {"kv-cache-dtype": ["auto", "fp8"]}), worker, budget)
    had_time_for_lossless = state.history.find({"linear-backend": "marlin"}) is not None
    assert had_time_for_lossless == (budget > 900) and "kv-cache-dtype" not in state.best.settings
    assert resume_simulated(state, worker, 14_400).best.settings == {"linear-backend": "marlin"}


def simulated(scenario, budget=7200, **options):
    return simulate_study(*pose(scenario, 0, **options), SimulatedWorker(World(scenario, 0), 0), budget)


def test_a_launch_that_misses_a_limit_is_replaced_for_that_reason():
    state, _ = study(1, 3600, min_context="32768")
    assert state.progress.verdict.reason == "limit" and state.best.context == 32_768
    assert "because it keeps the limits" in text_of(state) and "beyond the noise" not in text_of(state)


def test_a_launch_that_missed_a_limit_by_bad_luck_is_not_replaced_by_a_slower_one():
    limit = 1.02 * study(1, 260)[0].history.trials[0].measurements[0].tpot_ms.p50
    state, _ = study(0.8, 3600, {"cutlass": [0.96], "marlin": [1.3, 1.3]}, slo=[f"tpot_p50<={limit:.2f}ms"])
    assert state.history.boots[2].confirms == 1 and state.best is state.history.trials[0]


@pytest.mark.slow
def test_min_context_counts_for_requests_that_the_launch_cannot_hold():
    scenario = LONG_24GB._replace(flags="--max-model-len 65536")
    state = simulated(scenario, objective="latency", min_context="128K", prompt_tokens="60000-120000", concurrency=1)
    assert state.best.context == 131_072 and "a request has up to" in text_of(state)


def test_a_winner_with_the_room_gets_back_the_context_that_a_repair_took():
    scenario = LONG_24GB._replace(flags="--max-model-len 131072", load=(64, 4096, 256, 64))
    state = simulated(scenario, tune={"kv-cache-dtype": ["auto", "fp8"]})
    assert state.history.reference.context < state.best.context == 131_072


def test_the_best_lossless_context_is_tuned():
    scenario = Scenario(RTX_5060_TI, 1, DENSE_8B._replace(checkpoint=LONG_8B.checkpoint), "--max-model-len 8192", ())
    lossy, lossless = (simulated(scenario, objective="context", lossless=only) for only in (False, True))
    shown = as_json(Result(lossy), Path("study"))
    assert shown["best"]["lossy"] and shown["best_lossless"]["context"] >= 0.95 * lossless.best.context


@pytest.mark.slow
def test_the_confirmation_adds_no_trial_and_the_search_does_not_follow_it():
    state = simulated(SCENARIO._replace(flags="--max-model-len 8192 --enforce-eager"), 3600)
    gave_trials = {trial.boot for trial in state.history.trials}
    confirming = [
        b.number for b in state.history.boots.values() if b.confirms is not None and b.number not in gave_trials
    ]
    assert max(gave_trials) < min(confirming)
