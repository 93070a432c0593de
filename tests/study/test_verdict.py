"""What a study hands over, and how sure it says that is. On the simulated clock."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest

from autotune.cli.screen import print_table
from autotune.report.export import export
from autotune.report.page import render_page
from autotune.report.result import Result
from autotune.report.summary import summarize
from autotune.search.history import History
from autotune.search.search import Search
from autotune.study.decisions import untried
from autotune.study.decisions.budget import Budget
from autotune.units import parse_seconds
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.worker import SimulatedWorker, resume_simulated, simulate_study
from benchmarks.simulation.world import World
from tests.flat_world import FlatWorld

SCENARIO = SCENARIOS["defaults are best"]
MARLIN = {"linear-backend": ["auto", "marlin"]}


class ScriptedBench(SimulatedWorker):
    """The boots of each launch are faster or slower by the factors of `luck`, in turn, and by 1 after that."""

    def __init__(self, gain, luck=None):
        super().__init__(FlatWorld(SCENARIO, 0, gain), 0, repeat_noise=0.004, boot_noise=0)
        self._script = {kernel: iter(factors) for kernel, factors in (luck or {}).items()}

    def boot(self, order):
        booted = super().boot(order)
        self._luck = 1 / next(self._script.get(self._config.linear, iter(())), 1)
        return booted


def study(gain, budget, luck=None, scenario=SCENARIO, **options):
    worker = ScriptedBench(gain, luck)
    return simulate_study(*pose(scenario, 0, **{"tune": MARLIN} | options), worker, budget), worker


def text_of(state):
    summary = summarize(Result(state), Path("study"))
    lines = [summary.headline, summary.verdict, *summary.costs, *summary.remarks, *summary.untried, *summary.warnings]
    return "\n".join([*lines, *(command for _, command in summary.commands)])


def test_a_gain_that_two_noisy_pairs_do_not_prove_is_exported_with_its_interval():
    state, _ = study(1.16, 850, {"marlin": [1, 0.94, 1.06], "cutlass": [1, 0.96, 1.04]})
    verdict, result = state.progress.verdict, Result(state)
    assert verdict.status == "likely" and state.best.settings == {"linear-backend": "marlin"}
    interval = f"{verdict.gain.low:.2f}x to {verdict.gain.high:.2f}x"
    for text in (text_of(state), render_page(result, Path("study")), export(result, result.best, "yaml")):
        assert interval in text and "likely" in text and "already the best" not in text


def test_the_printed_budget_settles_an_unsure_verdict_with_confirming_boots_alone():
    state, worker = study(1.3, 920, {"marlin": [1, 0.7, 1.2], "cutlass": [1, 1.25, 0.9]})
    verdict, boots, trials = state.progress.verdict, len(state.history.boots), len(state.history.trials)
    assert verdict.status == "inconclusive" and verdict.gain.low < 1 < verdict.gain.ratio
    assert re.search(r"autotune resume study --budget \d", text_of(state)) and "already the best" not in text_of(state)
    resume_simulated(state, worker, verdict.settling_budget)
    assert state.progress.verdict.status == "proved" and len(state.history.trials) == trials
    assert {boot.confirms for boot in list(state.history.boots.values())[boots:]} == {0, 1}


def test_an_unsure_study_that_ran_out_of_time_also_prints_a_budget_that_searches_on():
    luck = {"marlin": [1, 0.7, 1.2], "cutlass": [1, 1.25, 0.9]}
    state, worker = study(1.3, 600, luck, tune=MARLIN | {"kv-cache-dtype": ["auto", "fp8"]})
    trials = len(state.history.trials)
    command = dict(summarize(Result(state), Path("study")).commands)["To search on as well"]
    assert len(resume_simulated(state, worker, parse_seconds(command.split()[-1])).history.trials) > trials


@pytest.mark.parametrize("recurrent", [False, True])
def test_an_eager_context_that_barely_fits_draws_a_warning_where_kernels_are_tuned(recurrent):
    scenario = SCENARIOS["cannot boot"]
    model = scenario.model._replace(checkpoint=scenario.model.checkpoint.but(gated_delta_net=recurrent))
    scenario = scenario._replace(model=model, flags="--max-model-len 4096 --enforce-eager", load=())
    posed = pose(scenario, 0, objective="context", tune={"max-num-seqs": [1]})
    state = simulate_study(*posed, SimulatedWorker(World(scenario, 0), 0), 3600)
    assert state.best.context > 4096 and ("barely fits" in text_of(state)) == recurrent


def test_already_the_best_is_said_only_when_the_boots_show_it():
    ample, short = (study(1, budget)[0] for budget in (3600, 200))
    assert ample.progress.verdict.status == "no_gain" and "already the best found" in text_of(ample)
    assert short.progress.verdict.status == "inconclusive" and "already the best" not in text_of(short)


def test_the_baseline_is_neither_confirmed_against_itself_nor_stressed_for_nothing():
    slower, faster = (study(gain, 3600)[0].history for gain in (0.7, 1.5))
    assert [(boot.confirms, boot.stressed) for boot in slower.boots.values() if not boot.searches] == [(0, True)]
    assert [boot.confirms for boot in faster.boots.values() if boot.stressed] == [1]


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--compilation-config.cudagraph_capture_sizes=[1,2,4,8,16]", {"max-cudagraph-capture-size": [2048]}),
        ("", {"kv-cache-dtype": ["auto", "fp8"]}),
    ],
)
def test_the_winner_carries_no_change_that_brought_nothing(flags, idle):
    scenario = SCENARIO._replace(flags=f"{SCENARIO.flags} {flags}")
    state, _ = study(1.3, 7200, scenario=scenario, tune=MARLIN | idle)
    assert any(idle.keys() & trial.settings for trial in state.history.trials)
    assert state.best.settings == {"linear-backend": "marlin"}
    knob, *_, brought = summarize(Result(state), Path("study")).changes[1]
    assert knob == "linear-backend" and re.match(r"1\.(29|3\d)x the speed", brought)


def test_each_untried_value_has_its_own_reason():
    posed = pose(SCENARIO, 0, tune={"attention-backend": ["FLASH_ATTN", "FLASHINFER"]})
    state = simulate_study(*posed, SimulatedWorker(World(SCENARIO, 0), 0), budget=500)
    assert "attention-backend=FLASH_ATTN: is what vLLM chooses by itself" in text_of(state)
    assert re.search(r"attention-backend=FLASHINFER: no time was left.*first build", text_of(state))
    assert not any("FLASHINFER" in str(boot.proposal.booted) for boot in state.history.boots.values())


def test_a_likely_loser_is_not_held_out_as_wanting_time():
    state = simulate_study(*pose(SCENARIO, 0), SimulatedWorker(World(SCENARIO, 0), 0), budget=3600, trials=1)
    search = Search(state.problem, state.history).update(state.search_workload, state.pace)
    with patch.object(untried, "worth_a_boot", return_value=True):
        reasons = {left.values: left.reason for left in untried.untried_values(search, Budget(3600, 0))}
    assert "expected to be slower" in reasons[True,] and "no time was left" in reasons["fp8",]


def test_a_cache_type_is_one_change_away_whatever_the_leader_s_attention():
    posed = pose(SCENARIOS["cannot boot"]._replace(flags="--max-model-len 2048", load=()), 0, objective="context")
    search = Search(posed[1], History())
    leader = {"attention-backend": "TRITON_ATTN", "kv-cache-dtype": "fp8"}
    assert "attention-backend" not in search.one_change(leader, "kv-cache-dtype", "turboquant_4bit_nc")
    assert search.one_change(leader, "kv-cache-dtype", "auto")["attention-backend"] == "TRITON_ATTN"


@pytest.mark.parametrize("budget", [600, 650, 700])
def test_a_lead_that_fades_in_the_last_boot_leaves_the_baseline_to_export(budget):
    state, _ = study(1, budget, {"marlin": [1.14, 1.08], "cutlass": [1, 1.08]})
    assert state.best is state.history.reference and state.progress.verdict.finalist.trial == 1


def test_a_long_value_does_not_stretch_the_summarys_columns(capsys):
    drafts = '{"method":"ngram","num_speculative_tokens":5,"prompt_lookup_max":4}'
    print_table([("", "baseline", "best"), ("speculative-config", "off", drafts), ("tok/s", "96", "271")], right=(1, 2))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  speculative-config       off   [1]",
        "  tok/s                     96   271",
        f"  [1] {drafts}",
    ]


def test_the_users_launch_is_the_export_where_it_stays_even_without_a_plain_boot():
    state, _ = study(1, 260)
    assert state.best is state.history.trials[0] and not state.history.confirmed()
    assert "is your own launch" in export(Result(state), state.best, "yaml")


def test_the_summary_has_one_column_and_one_figure_where_the_launch_stays():
    state, _ = study(0.7, 3600, scenario=SCENARIO._replace(flags="--max-model-len 8192 --kv-cache-dtype fp8"))
    summary = summarize(Result(state), Path("study"))
    [figures] = (table.rows for table in summary.tables if table.title == "Figures")
    assert figures[0] == ("", "baseline") and dict(figures)["Throughput, tok/s"] in summary.headline
    assert "Lossless" not in text_of(state)


def test_limits_that_nothing_keeps_end_with_the_nearest_miss_and_advice():
    state, _ = study(1.3, 3600, slo=["tpot_p50<=1ms"])
    summary = summarize(Result(state), Path("study"))
    assert (
        state.best is None and "nearest is trial 1" in summary.headline and summary.tables[0].rows[0][-1] == "nearest"
    )
    assert re.search(r"loosen it to --slo 'tpot_p50<=\d+ms'.*--concurrency", text_of(state))


def test_a_likely_gain_is_confirmed_past_six_pairs_while_there_is_time_and_a_doubtful_one_is_not():
    shaky = [1, *[0.96, 1.04] * 20]
    likely, doubtful = (study(gain, 14_400, {"marlin": shaky, "cutlass": shaky})[0] for gain in (1.065, 1.05))
    assert likely.progress.verdict.status == "proved" and likely.progress.verdict.gain.boots > 6
    assert doubtful.progress.verdict.status == "inconclusive" and doubtful.progress.verdict.gain.boots == 6
