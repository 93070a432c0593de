"""`bench --slo` and `--capacity`, against queueing models and against the fake vLLM."""

import json
from statistics import median

import pytest

from autotune.engine.server import _free_port as free_port
from autotune.measure.capacity import CapacitySearch
from autotune.measure.slo import Slo
from benchmarks.capacity_probes import WORKLOAD, QueueingServer, trial

LOAD = ["--prompt-tokens", "8", "--output-tokens", "30"]


def test_the_capacity_in_users_takes_few_probes():
    probes, _, close, covered = zip(*(trial("users", seed) for seed in range(12)), strict=True)
    assert median(probes) <= 8 and sum(close) >= 10 and sum(covered) >= 11


@pytest.mark.slow
def test_a_low_rate_is_not_overstated_for_want_of_bursts():
    small = [seed for seed in range(60) if QueueingServer(seed).batch <= 12]
    _, errors, _, covered = zip(*(trial("rate", seed) for seed in small), strict=True)
    assert (
        sum(error > 0.15 for error in errors) <= 1 and abs(median(errors)) < 0.05 and sum(covered) >= 0.85 * len(small)
    )


def test_a_queue_that_grows_misses_though_the_limit_is_still_kept():
    server = QueueingServer(7)
    search = CapacitySearch(WORKLOAD, [Slo.parse("ttft_p95<=1h")], "rate", thorough=True)
    most = server.batch / server._seconds(server.batch)
    below, above = (search.probe(0, server.send(search.steady(most * share, 2), noisy=False)) for share in (0.8, 1.15))
    assert below.kept and above.queue_grows and not above.kept
    assert above.requests_per_second == pytest.approx(most, rel=0.08)


def test_a_loser_costs_one_probe():
    server = QueueingServer(3)
    search = CapacitySearch(WORKLOAD, server.slos, "users", thorough=False)
    found = search.run(server.send, start=2 * server.capacity(search), must_keep_start=True)
    assert found.abandoned and server.probes == 1


def test_a_search_that_is_short_of_time_keeps_what_it_has_found():
    server = QueueingServer(3)
    search = CapacitySearch(WORKLOAD, server.slos, "users", thorough=False)
    true = server.capacity(search)
    found = search.run(server.send, start=true / 4, must_keep_start=True, spare_seconds=0)
    assert server.probes <= 2 and not found.abandoned and found.capacity.limited_by == "time"
    assert round(true / 4) <= found.capacity.value <= true


def test_no_probe_goes_far_beyond_what_the_cache_holds():
    """The first token stays quick until the cache is full, so its latency alone would suggest a far higher load."""
    server, loads = QueueingServer(3), []
    turn = server.send(WORKLOAD.but(concurrency=server.batch, requests=server.batch)).e2e_ms.mean
    search = CapacitySearch(WORKLOAD, [Slo.parse(f"ttft_p95<={0.4 * turn:.0f}ms")], "users", thorough=False)

    def send(load):
        loads.append(load.concurrency)
        return server.send(load).but(peak_cache_use=min(load.concurrency / server.batch, 1))

    found = search.run(send, start=0.9 * server.batch).capacity
    assert found.value == pytest.approx(server.capacity(search), rel=0.06) and max(loads) < 1.3 * found.value


@pytest.mark.parametrize("kind", ["users", "rate"])
def test_a_probe_s_time_is_foreseen(kind):
    server = QueueingServer(3)
    search = CapacitySearch(WORKLOAD, server.slos, kind, thorough=True)
    load = search.run(server.send, None).capacity.value
    each = server.send(search.steady(load, 1)).e2e_ms.mean / 1000
    assert search.seconds_of(load, each) == pytest.approx(server.send(search.steady(load, each)).seconds, rel=0.3)


def test_the_load_and_the_time_are_bounded():
    server = QueueingServer(3)
    easy = server.send(WORKLOAD)
    search = CapacitySearch(WORKLOAD, [Slo.parse("e2e_p50<=1h")], "users", thorough=False)
    endless = search.run(lambda _: easy, None).capacity
    assert (endless.value, endless.high, endless.limited_by) == (8192, None, "load")
    cut = search.run(lambda load: easy.but(abandoned=load.concurrency > 100), None).capacity
    assert 8 < cut.value <= 100 and cut.limited_by == "time"


@pytest.fixture
def bench(rig):
    """The server runs six requests at once, each for 0.3 s, and gives the first token after a third of that."""
    rig.env["FAKE_STEP"], port = "0.01", free_port()
    with rig.serving("model", "--host", "127.0.0.1", "--port", port, "--max-num-seqs", "6"):
        yield lambda *words, code=0: rig.call("bench", "--url", f"127.0.0.1:{port}", *LOAD, *words, code=code)


@pytest.mark.slow
def test_bench_finds_the_users_that_a_server_holds(bench):
    found = json.loads(bench("--slo", "ttft_p90<=250ms", "--capacity", "users", "--json").stdout)
    assert found["capacity"]["value"] == 6 and found["slo_met"] and len(found["capacity"]["curve"]) <= 4
    assert found["requests_per_second"] == pytest.approx(20, rel=0.25)
    missed = bench("--slo", "ttft_p50<=250ms", "--concurrency", "12", code=1).stdout
    assert "It misses the limits: ttft_p50<=250ms by" in missed and "after a ramp of 12" in missed
    alone = bench("--slo", "ttft_p50<=50ms", "--capacity", "users", "--concurrency", "2", code=1).stdout
    assert "It misses the limits even at 1 user: ttft_p50<=50ms by" in alone


@pytest.mark.slow
def test_bench_notices_a_queue_that_grows_at_a_rate(bench):
    said = bench("--slo", "ttft_p95<=1m", "--rate", "25", "--requests", "50", code=1).stdout
    assert "its queue keeps growing" in said


def test_capacity_needs_limits(rig):
    assert "--slo" in rig.call("bench", "--url", "127.0.0.1:1", "--capacity", "users", code=2).stderr
    assert "--slo" in rig.run("--objective", "capacity", code=2).stderr
    assert "--objective capacity" in rig.run("--capacity", "rate", code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("ended", "code"), [("server", 1), ("signal", 130)])
def test_a_search_that_is_cut_short_keeps_its_finished_probes_and_states_no_capacity(rig, ended, code):
    rig.env["FAKE_STEP"], port = "0.02", free_port()
    with rig.serving("model", "--host", "127.0.0.1", "--port", port) as server:
        limits = ["--slo", "ttft_p90<=20s", "--capacity", "users", "--concurrency", "4", "--json"]
        bench = rig.start("bench", "--url", f"127.0.0.1:{port}", *LOAD, *limits)
        assert all("Trying" in bench.stderr.readline() for _ in range(2))
        server.kill() if ended == "server" else bench.terminate()
        shown, errors = bench.communicate()
    found = json.loads(shown)
    assert bench.returncode == code and found["capacity"]["limited_by"] == ended
    assert [probe["load"] for probe in found["capacity"]["curve"]] == [4]
    assert ("stopped serving" in errors) == bool(found["failed_requests"]) == (ended == "server")
