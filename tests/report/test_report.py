"""Stored studies: the format, the API and the page."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import autotune
from autotune.report.page import render_page
from autotune.report.result import Result
from autotune.report.summary import _changes
from autotune.search.changes import contributions
from autotune.study.storage.store import Store
from benchmarks.simulation.scenarios import SCENARIOS
from tests.rig import DATA
from tests.search.test_layouts import study
from tests.search.test_recorded import replayed

FORMAT_1 = DATA / "study-format-1"


def test_a_study_of_format_1_opens_whole(rig):
    study = autotune.open_study(shutil.copytree(FORMAT_1, rig.folder / "study"))
    assert study.best.trial == 4 and round(study.best.score) == 6794
    assert study.best.args["kv-cache-dtype"] == "fp8" and study.best.argv[-2:] == ["--max-num-seqs", "128"]
    assert list(study.trials["confirmed"]) == [True, True, False, False, True]
    assert study.optuna.best_trial.params["max-num-seqs"] == 128
    shown = rig.show()
    assert (round(shown["gain"]["ratio"], 2), shown["boots"], shown["best_lossless"]["number"]) == (1.27, 5, 1)
    for form in ("yaml", "shell", "docker", "compose"):
        assert "fp8" in rig.call("export", "study", "--format", form).stdout


def test_slower_streams_are_set_against_the_wait_for_a_whole_answer(rig):
    shutil.copytree(FORMAT_1, rig.folder / "study")
    assert "(100 to 74.7 tok/s), but whole answers come sooner" in rig.in_full()


def test_changes_that_were_never_measured_apart_are_credited_together(tmp_path):
    result = Result(Store.open(shutil.copytree(FORMAT_1, tmp_path / "study")).load())
    found = {c.knobs: round(c.speed, 2) for c in contributions(result.problem, result.history, result.best.settings)}
    assert found == {("kv-cache-dtype", "max-cudagraph-capture-size", "max-num-seqs"): 1.28}


def test_a_share_that_was_lowered_for_headroom_is_credited_with_no_speed(tmp_path):
    state, search = Store.open(shutil.copytree(FORMAT_1, tmp_path / "study")).load(), replayed("big-hybrid-h100")
    state.problem, state.history = search.problem, search.history
    state.progress = state.progress.but(verdict=state.progress.verdict.but(winner=5))
    _, *rows = _changes(Result(state), {"baseline": state.history.trials[0], "best": state.history.trials[5]})
    assert [(knob, brought) for knob, *_, brought in rows] == [
        ("max-num-batched-tokens", "1.12x the speed"),
        ("gpu-memory-utilization", "leaves memory free"),
    ]
    # A share that is only lower than a repair's is no lower than the user's.
    given = state.problem.deployment.launch.but(args={"gpu-memory-utilization": 0.5})
    state.problem = state.problem.but(deployment=state.problem.deployment.but(launch=given))
    repaired = state.history.trials[0].but(settings={"gpu-memory-utilization": 0.98})
    assert "leaves memory free" not in str(_changes(Result(state), {"a": repaired, "b": state.history.trials[5]}))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.slow
def test_the_page_draws_offline_sorts_and_keeps_text_as_text(rig):
    markup = "<img src=x onerror=alert(1)>"
    rig.fault("captured/v026_linear_machete_on_fp8", {"linear-backend": "marlin"})
    rig.run("--tune", "linear-backend=auto,marlin", "--tune", f"env.NOTE={markup}", "--trials", "3")
    rig.call("report", "study")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, events = (browser.new_context(offline=True, viewport={"width": 380, "height": 800}).new_page(), [])
        for event in ("console", "pageerror", "request"):
            page.on(event, lambda happened: events.append(getattr(happened, "url", happened)))
        page.goto(url := (rig.folder / "study/report.html").as_uri())
        assert not page.locator("svg").count(), "three trials make no chart"
        assert markup in page.inner_text("#trials") and not page.locator("img").count()
        assert "was requested but no" in page.locator("section", has_text="Failures").inner_text()
        assert "was requested but no" not in page.locator("section", has_text="Kernels").first.inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        page.locator("#trials th").first.click()
        assert page.locator("#trials tbody td:first-child").all_inner_texts() == ["2", "1", "0"]
        assert events == [url]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.slow
def test_the_tradeoff_chart_draws_the_limit_between_the_loads_that_keep_and_miss_it(tmp_path):
    state, _ = study(SCENARIOS["tight cache"], 900, objective="capacity", slo="tpot_p95<=10ms")
    (page_file := tmp_path / "report.html").write_text(render_page(Result(state), tmp_path), encoding="utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(page_file.as_uri())
        chart = page.locator("section", has_text="One user against all")
        limit = chart.locator(".limit").evaluate("line => line.getBBox().x")
        missed, kept = (
            chart.locator(f".chart .dot{which}").evaluate_all("dots => dots.map(d => d.transform.baseVal[0].matrix.e)")
            for which in (".misses", ":not(.misses)")
        )
        assert max(missed) <= limit <= min(kept) and "tpot_p95<=10ms" in chart.inner_text()
        assert chart.locator(".front").evaluate("line => line.getTotalLength()") > 0
        assert "not confirmed" in " ".join(chart.locator(".dot title").all_text_contents())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.slow
def test_the_page_marks_confirmed_and_lossy_trials_and_clips_no_figure(tmp_path):
    state, _ = study(SCENARIOS["tight cache"], 1800)
    drafting = {"speculative-config": {"method": "suffix", "num_speculative_tokens": 5, "suffix_decoding_max_tree": 9}}
    state.history.trials[state.best.number] = state.best.but(settings=state.best.settings | drafting)
    (page_file := tmp_path / "report.html").write_text(render_page(result := Result(state), tmp_path), encoding="utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(page_file.as_uri())
        chart, measured = page.locator("section", has_text="Best so far"), [t for t in state.history.trials if t.score]
        assert chart.locator(".chart .lossy rect").count() == sum(map(result.lossy, measured)) > 0
        assert chart.locator(".chart .ring").count() == len(result.confirmed) > 0
        overflowing = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => box.innerText)"
        assert page.locator(".scroll").evaluate_all(overflowing) == []
