"""What `autotune bench` prints."""

from autotune.cli.screen import print_json, print_table, say, warn
from autotune.measure.capacity import CapacitySearch
from autotune.measure.measurement import Capacity, Measurement
from autotune.measure.soak import Soak
from autotune.measure.workload import Workload
from autotune.report.doubts import measurement_doubts, percentile_doubts
from autotune.report.safety_text import soak_json, soak_text
from autotune.units import format_figure


def print_bench(
    measurement: Measurement,
    workload: Workload,
    search: CapacitySearch,
    met: bool | None,
    soak: Soak | None,
    as_json: bool,
) -> None:
    capacity = measurement.capacity
    sent = f"Requests of {workload.lengths}" if capacity else str(workload)
    few = [] if capacity else percentile_doubts([slo.statistic for slo in search.slos] or ["p95"], workload)
    for doubt in [*measurement_doubts([measurement], workload), *few]:
        warn(f"Warning: {doubt}")
    if measurement.failed_requests or measurement.stalled:
        warn(f"{measurement.failed_requests} requests failed. {measurement.error or 'The server stopped sending.'}")
    if as_json:
        figures = {"workload": sent, "requests_per_second": measurement.requests_per_second, "slo_met": met}
        return print_json(measurement.model_dump() | figures | {"soak": soak_json(soak)})
    if capacity:
        say(_capacity_text(capacity, measurement, search), bold=True)
        say(f"{sent}, at each load without its ramp.")
        _print_curve(capacity, search)
    else:
        _print_load(measurement, workload)
        if met is not None:
            say("It keeps the limits." if met else f"It misses the limits: {_misses(measurement, search)}.", bold=True)
    return say(soak_text(soak), bold=True) if soak else None


def _print_load(measurement: Measurement, workload: Workload) -> None:
    speed, seconds = measurement.output_tokens_per_second, measurement.seconds
    say(f"{speed:,.1f} output tokens a second, over {seconds:.1f} s", bold=True)
    say(f"{workload}" + f", after a ramp of {workload.ramp}" * bool(workload.ramp))
    latencies = {
        "first token": measurement.ttft_ms,
        "each token": measurement.tpot_ms,
        "whole request": measurement.e2e_ms,
    }
    rows = [(name, *(f"{ms:,.1f}" for ms in (of.p50, of.p95, of.p99))) for name, of in latencies.items()]
    print_table([("ms", "p50", "p95", "p99"), *rows], right=(1, 2, 3))


def _capacity_text(capacity: Capacity, measurement: Measurement, search: CapacitySearch) -> str:
    users = search.kind == "users"
    if capacity.limited_by in ("server", "signal"):
        return "The search was cut short. These probes had finished."
    if not capacity.value:
        lightest = capacity.curve[0].load
        load = f"{lightest:g} user{'s' * (lightest > 1)}" if users else f"{lightest:.3g} requests a second"
        return f"It misses the limits even at {load}: {_misses(measurement, search)}."
    low, value, high = (
        f"{figure:,.0f}" if users else f"{figure:.3g}" if figure < 100 else format_figure(figure)
        for figure in (capacity.low, capacity.value, capacity.high or 0)
    )
    within = f"{value} {'users' if users else 'requests a second'} within {' and '.join(map(str, search.slos))}"
    return (
        f"It serves {within}. The capacity lies between {low} and {high}."
        if capacity.high
        else f"It serves at least {within}."
    )


def _misses(measurement: Measurement, search: CapacitySearch) -> str:
    ratios = {slo: slo.observed_ms([measurement]) / slo.limit_ms for slo in search.slos}
    said = [f"{slo} by {ratio - 1:.0%}" for slo, ratio in ratios.items() if ratio > 1]
    said += ["its queue keeps growing"] * bool(measurement.queue_growth)
    return " and ".join(said) or "requests fail"


def _print_curve(capacity: Capacity, search: CapacitySearch) -> None:
    head = (
        search.kind,
        "requests/s",
        "tok/s",
        *(f"{slo.metric}_{slo.statistic}, ms" for slo in search.slos),
        "timed",
        "",
    )
    rows = [
        (
            f"{probe.load:g}",
            f"{probe.requests_per_second:,.2f}",
            format_figure(probe.output_tokens_per_second),
            *(format_figure(slo.of(probe)) for slo in search.slos),
            str(probe.requests),
            "kept" if probe.kept else "queue grows" if probe.queue_grows else "missed",
        )
        for probe in capacity.curve
    ]
    print_table([head, *rows], right=range(len(head) - 1))
