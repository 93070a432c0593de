"""The user's own traffic, checked at a server that keeps what it gets."""

import itertools
import json
import operator
import socket
import time

import pytest

from autotune.engine.traffic_metrics import Histogram, Scrape
from autotune.errors import InputError
from autotune.files import read_lines
from autotune.measure import request_file
from autotune.measure.natural_text import natural_texts
from autotune.measure.prompts import request_body
from autotune.measure.recording import Recording
from autotune.measure.request_file import read_requests
from autotune.measure.sizing import size_workload
from autotune.measure.stream import StreamedAnswer
from autotune.measure.workload import WorkloadOptions, build_workload
from autotune.study.setup.definition import define
from autotune.study.setup.spec import StudySpec
from tests.rig import DATA

CASES = DATA / "workloads"
EXPECTED = json.loads((CASES / "expected.json").read_text())
HI = [{"role": "user", "content": "hi"}]


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "traffic").write_text(text)
        return path

    return save


@pytest.fixture
def url(rig):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rig.env["FAKE_KEEP"] = "1"
    with rig.serving("model", "--host", "127.0.0.1", "--port", port, "--lora-modules", "sql-lora=/sql"):
        yield f"http://127.0.0.1:{port}"


def shared_tokens(one, other):
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one["prompt"], other["prompt"])))


def received(rig):
    return [json.loads(line) for line in (rig.folder / "state/requests.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "name", [name for name, case in EXPECTED.items() if "prompt_tokens" in case and "send_at_s" in case]
)
@pytest.mark.slow
def test_a_trace_is_replayed_with_its_lengths_times_and_prefixes(rig, url, name):
    rig.call("bench", "--url", url, "--workload", CASES / name)
    got, case = received(rig), EXPECTED[name]
    assert [len(body["prompt"]) for body in got] == case["prompt_tokens"]
    assert [body["max_tokens"] for body in got] == case["output_tokens"] and all(body["ignore_eos"] for body in got)
    assert [row.at for row in read_requests(CASES / name).rows] == case["send_at_s"]
    assert got[-1]["at"] - got[0]["at"] > case["send_at_s"][-1] / 2
    shared = [max(shared_tokens(body, before) for before in got[:at]) for at, body in enumerate(got) if at]
    assert shared == case.get("shared_prefix_tokens", [0, 0, 0])[1:]


def test_a_conversation_goes_turn_by_turn_with_the_servers_own_answers(rig, url):
    rig.call("bench", "--url", url, "--workload", CASES / "questions_in_turns.jsonl")
    *firsts, second = sorted(([m["content"] for m in body["messages"]] for body in received(rig)), key=len)
    assert sorted(firsts) == [[text] for text in EXPECTED["questions_in_turns.jsonl"]["first_user_messages"]]
    assert second == ["How do I keep rice from sticking?", "a b" * 3, "And in a steel pot?"]


def test_a_request_is_sent_as_written_and_each_change_is_said_once(rig, url, saved):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    own = {"model": "sql-lora", "messages": image, "chat_template_kwargs": {"enable_thinking": False}, "stop": ["\n"]}
    own |= {"structured_outputs": {"choice": ["a"]}, "n": 2, "top_k": 5, "max_tokens": 99, "temperature": 0.3}
    others = [{"model": "gpt-4o", "messages": HI, "max_tokens": 103814, "api_key": "sesame"}, {"prompt": "a " * 5000}]
    path = saved(lines(own, *others, *others))
    said = rig.call("bench", "--url", url, "--workload", path, "--concurrency", 1).stderr
    first, second, _ = received(rig)
    assert first == first | own and not {"ignore_eos", "temperature", "api_key"} & second.keys()
    assert second["model"] == "model" and 4000 < second["max_tokens"] < 4096
    for change in (
        "no model or adapter gpt-4o",
        "lower max_tokens",
        "do not fit the context",
        "will not be sent: api_key",
    ):
        assert said.count(change) == 1
    assert "images" in rig.call("plan", "model", "--workload", path, "--text-only", code=2).stderr


def test_the_first_token_is_the_first_with_content():
    answer = StreamedAnswer(keep_text=False)
    for now, data in enumerate(
        [b": hi\n\n", b'data: {"choices": [{"delta": {"role": "assistant"}}]}\n\ndata: {"cho'], 1
    ):
        answer.feed(data, now)
    answer.feed(b'ices": [{"delta": {"reasoning": "Hm"}}]}\n\n', 7)
    answer.feed(b'data: {"choices": [{"delta": {"content": "Yes"}}]}\n\n', 9)
    assert (answer.first, answer.last) == (7, 9)


def test_a_file_is_described_by_its_own_lengths(saved):
    workload = build_workload(WorkloadOptions(str(saved('{"prompt": "hi"}')), requests=4), [])
    assert str(workload).startswith("4 own requests of about 1 prompt tokens and answers that the model ends")


@pytest.mark.parametrize(
    "text",
    [
        "Timestamp,Model,Request tokens,Response tokens,Log Type\n5,a,820,61,x\n6,a,9,0,x\n7.5,a,2210,18,x\n",
        "\ufeffsep=;\r\nTimestamp;Request tokens;Response tokens\r\n5;820;61\r\n;;\r\n7,5;2.210;18\r\n",
        'My trace\n\nTIMESTAMP\tContextTokens\tGeneratedTokens\n2026-03-02 09:00:02.5\t"2,210"\t18\n'
        "2026-03-02 09:00:00\t820.0\t61\n",
        lines(
            {"startTime": "2026-03-02T09:00:00Z", "prompt_tokens": 820, "completion_tokens": 61, "messages": {}},
            {"startTime": "2026-03-02T10:00:02.5+01:00", "prompt_tokens": 2210, "completion_tokens": 18},
        ),
        lines(
            {"timestamp": 1772442000000, "prompt_tokens": 820, "output_tokens": 61},
            {"timestamp": 1772442002500, "prompt_tokens": 2210, "output_tokens": 18},
        ),
    ],
)
def test_traces_in_other_forms_read_the_same(saved, text):
    rows = read_requests(saved(text)).rows
    assert [(row.at, row.prompt_tokens, row.max_tokens) for row in rows] == [(0, 820, 61), (2.5, 2210, 18)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TIMESTAMP,ContextTokens\n3/2/2026 9:00,820", "line 2: the time '3/2/2026 9:00' .* spreadsheet"),
        ("input_length,output_length\n2,210,18", "line 2: it has more cells"),
        ("a,b\n1,2", "neither JSON nor a table"),
        (lines({"input_length": 5000, "hash_ids": [1, 2, 3, 4, 5, 6, 7]}), "no block size"),
        (lines({"input_length": 5, "timestamp": 1}, {"input_length": 5}), "line 2: only some rows have a time"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_requests(saved(text))


def test_a_tables_numbers_become_numbers_and_its_text_stays_text(saved):
    [row] = read_requests(saved("Prompt;Model;Stop;Temperature;Max tokens\n[1];7;1;0,5;2E+01")).rows
    assert (row.body, row.max_tokens) == ({"prompt": "[1]", "model": "7", "stop": "1", "temperature": 0.5}, 20)


def test_sharegpt_keeps_each_turn_with_its_answers_length(saved):
    turns = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "x" * 40}, {"from": "human", "value": "And?"}]
    [row] = read_requests(saved(json.dumps([{"conversations": turns}, {"conversations": []}], indent=1))).rows
    assert (row.body, row.max_tokens) == ({"messages": [{"role": "user", "content": "Why?"}]}, 10)
    assert [turn.content for turn in row.later_turns] == ["And?"]


def test_a_study_takes_a_window_that_stands_for_a_long_trace(saved, monkeypatch):
    """The trace begins slow and short, and ends quick and long. Only a part of it is read."""
    monkeypatch.setattr(request_file, "MOST_READ", 4000)
    rows = (f"{30 * number**0.5:.3f},{100 + number // 10},50" for number in range(20_000))
    path, notices = saved("timestamp_s,input_length,output_length\n" + "\n".join(rows)), []
    asked = build_workload(WorkloadOptions(str(path)), notices)
    sized = size_workload(asked, lambda _: 1, budget=3600).workload
    assert "from all over it" in notices[0] and "of the file's 20,0" in str(sized) and "numbers " in str(sized)
    assert sized.mean_prompt == pytest.approx(1100, rel=0.3) and sized.rate == pytest.approx(20_000 / 4243, rel=0.5)
    assert [row.number for row in sized.rows] == list(range(sized.rows[0].number, sized.rows[-1].number + 1))


def test_speculation_gets_real_text_at_the_workloads_lengths_and_prefix():
    workload = define(StudySpec(model="m", space="speculative", workload="agents"))[0].workload
    texts = [[hash(word) for word in text.split()] for text in natural_texts(8192)]
    first, second, again = (request_body(workload, texts, *at) for at in ((1, 0), (1, 1), (2, 0)))
    assert shared_tokens(first, second) == 3686 < 4096 <= len(first["prompt"])
    assert first["prompt"] != again["prompt"] and again["cache_salt"] != first["cache_salt"] == second["cache_salt"]
    assert all(len(text) > 10 * 60_000 for text in natural_texts(60_000))


def test_a_recording_has_the_true_means_and_rate(saved):
    def scrape(short, long, hits):
        lengths = Histogram({100: 0, 200: short, 500: short, float("inf"): short + long}, 130 * short + 9000 * long)
        return Scrape(
            lengths,
            Histogram({20: 0, 50: short + long, float("inf"): short + long}, 33 * (short + long)),
            6,
            10 * hits,
            4 * hits,
            1,
        )

    recording = Recording(scrape(7, 7, 5), scrape(7, 7, 5))
    for second in range(1, 101):
        recording.add(scrape(7 + 300 * second, 7 + 10 * second, 5 + second), second)
    workload = build_workload(WorkloadOptions(str(saved(lines(*recording.rows())))), [], whole_file=True)
    assert (workload.mean_prompt, workload.mean_output, workload.rate) == pytest.approx((416, 33, 310), rel=0.02)
    assert workload.rows[0].block_tokens == round(0.4 * workload.rows[0].length) and recording.concurrency == 6
    assert not scrape(1, 1, 1).follows(recording.last)


@pytest.mark.slow
def test_a_study_runs_from_what_was_recorded(rig, url):
    assert "was idle" in rig.call("record", "--url", url, "--for", "300ms", "-o", "seen.jsonl", code=1).stderr
    recorder = rig.start("record", "--url", url, "-o", "seen.jsonl")
    assert "Watching" in recorder.stdout.readline()
    rig.call("bench", "--url", url, "--prompt-tokens", 70, "--output-tokens", 30, "--concurrency", 4, "--requests", 80)
    time.sleep(1)
    recorder.terminate()
    assert "do not show" in recorder.communicate()[0] and recorder.returncode == 0
    assert "exists" in rig.call("record", "--url", url, "-o", "seen.jsonl", code=2).stderr
    options = ["--workload", "seen.jsonl", "--tune", "max-num-seqs=1,8", "--trials", 2, "--requests", 8]
    assert "sent at a concurrency of" in rig.call("run", "model", "--out", "study", "--gpu", "none", *options).stdout
    assert rig.show()["best"]["confirmed"]


@pytest.mark.parametrize(("scrapes", "error"), [(40, 0.02), (1, 0.3)])
def test_a_few_long_prompts_are_recorded_at_about_their_length(scrapes, error):
    def scrape(lengths):
        bounds = (100, 200, 500, 1000, 2000, float("inf"))
        prompts = Histogram({bound: sum(length <= bound for length in lengths) for bound in bounds}, sum(lengths))
        return Scrape(prompts, Histogram(dict.fromkeys(bounds, len(lengths)), 20 * len(lengths)), 1, 0, 0, 1)

    served = [900] * 150 + [2500] + [900] * 248 + [2500]
    recording = Recording(scrape([]), scrape([]), context=4096)
    for step in range(1, scrapes + 1):
        recording.add(scrape(served[: 400 * step // scrapes]), step)
    lengths = sorted(row["input_length"] for row in recording.rows())
    assert lengths[:398] == pytest.approx([900] * 398, rel=0.01) and lengths[398:] == pytest.approx(
        [2500] * 2, rel=error
    )


def test_a_line_without_end_is_refused_before_it_is_read_whole(tmp_path):
    (path := tmp_path / "w.jsonl").write_text("a" * (2**21 + 1))
    with pytest.raises(InputError, match="a line of more than 2 MiB"):
        next(read_lines(path, 2**30, 2**21))
