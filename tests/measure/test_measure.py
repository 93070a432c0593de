import contextlib
import json
import os
import random
from unittest import mock

import pytest

from autotune.engine.install import Install
from autotune.execution.local import LocalWorker
from autotune.execution.worker import BootOrder, Load, OutOfTimeError
from autotune.launch.launch import Launch
from autotune.measure.load import LoadClient
from autotune.measure.prompts import request_body
from autotune.measure.sizing import size_workload
from autotune.measure.statistics import Noise, estimate_gain
from autotune.measure.workload import Span, WorkloadOptions, build_workload
from benchmarks.servers import serving
from tests.rig import SMALL_LOAD
from tests.served import served


def preset(name, **given):
    return build_workload(WorkloadOptions(name, **given), [])


def test_repeats_do_the_same_work_on_new_text_and_share_only_what_was_asked():
    first, again, other = (request_body(preset("chat"), [], *at)["prompt"] for at in ((1, 0), (2, 0), (1, 1)))
    assert len(first) == len(again) and first[:4] != again[:4] != other[:4]
    first, again, other = (request_body(preset("agents"), [], *at)["prompt"] for at in ((1, 0), (2, 0), (1, 1)))
    assert first[:3600] == other[:3600] and first[:4] != again[:4] and first[-4:] != other[-4:]


@pytest.mark.parametrize("tokens_a_second", [300, 10_000, 400_000])
def test_a_workload_is_sized_to_seconds_on_any_machine(tokens_a_second):
    def seconds(workload):
        return workload.requests * workload.longest / tokens_a_second

    assert 2 < seconds(size_workload(preset(None), seconds, budget=600).workload) < 10
    assert size_workload(preset(None, prompt_tokens=Span(99, 99)), seconds, 600).workload.prompt_tokens == (99, 99)


@pytest.mark.parametrize("name", [None, "chat"])
@pytest.mark.parametrize("stall", [3.3, 40])
def test_a_kernel_that_is_built_during_a_pilot_shortens_no_request(name, stall):
    seen = set()

    def seconds(workload):
        return 0.4 + workload.requests * workload.longest / 40_000

    def with_builds(workload):
        is_new = workload.longest not in seen and (stall > 10 or workload.longest < preset(name).longest)
        seen.add(workload.longest)
        return seconds(workload) + stall * is_new

    assert size_workload(preset(name), with_builds, 810) == size_workload(preset(name), seconds, 810)


@pytest.mark.parametrize("boots", [1, 2, 4])
def test_the_interval_holds_the_true_gain_95_times_in_100(boots):
    draw = random.Random(boots)

    def side(speed):
        levels = [speed * draw.lognormvariate(0, 0.04) for _ in range(boots)]
        return [[level * draw.lognormvariate(0, 0.05) for _ in range(4)] for level in levels]

    gains = [estimate_gain(side(1.1), side(1)) for _ in range(1000)]
    assert 930 <= sum(gain.low <= 1.1 <= gain.high for gain in gains) <= (1000 if boots == 1 else 990)


def test_a_load_that_outlasts_the_budget_is_cut_off_and_not_blamed(rig):
    rig.fault("hang_request")
    bench = LocalWorker(Install(version="any", flags={}), {}, patience=60)
    with mock.patch.dict(os.environ, rig.env), contextlib.closing(bench):
        bench.boot(BootOrder(launch=Launch(model=str(rig.folder / "model")), gpus=()))
        with pytest.raises(OutOfTimeError):
            bench.measure(Load(workload=preset("default").burst(4, 16, 16), seed=0, time_left=1))


def test_a_full_batch_ends_once_the_server_admits_no_more_and_leaves_the_next_load_whole(rig):
    crowd = preset("default").crowd(400, 2048)
    with served(rig, "--max-num-seqs", "2") as endpoint, contextlib.closing(LoadClient()) as client:
        cut, whole = (client.measure([endpoint], load, 0) for load in (crowd, crowd.burst(6, 8, 8)))
    assert cut.abandoned and cut.peak_running == 2 and not cut.failed_requests
    assert (whole.abandoned, whole.completed_requests) == (False, 6)


@pytest.mark.parametrize(("fault", "failed"), [("", 0), ("truncate", 8)])
def test_bench_counts_tokens_from_usage_and_notices_cut_streams(rig, fault, failed):
    rig.fault(fault)
    with mock.patch.dict(os.environ, rig.env), serving("vllm", str(rig.folder / "model"), "") as endpoint:
        rig.env["HTTP_PROXY"] = rig.env["http_proxy"] = "http://127.0.0.1:9"
        answer = rig.call("bench", "--url", f"{endpoint.url}/v1", "--json", *SMALL_LOAD, code=int(bool(failed)))
    measured = json.loads(answer.stdout)
    assert (measured["failed_requests"], measured["output_tokens"]) == (failed, 16 * (8 - failed))
    assert {"p50", "p95", "p99"} <= measured["ttft_ms"].keys() & measured["tpot_ms"].keys()


def test_one_boot_each_proves_nothing_on_a_host_that_drifts():
    assert estimate_gain([[94, 95]], [[52, 52]]).status == "proved"
    assert estimate_gain([[70, 70]], [[52, 52]]).status == "likely"
    assert estimate_gain([[94, 95]], [[52, 52]], Noise(spread=0.24, freedom=3)).status != "proved"
