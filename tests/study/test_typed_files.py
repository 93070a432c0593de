"""Study, space and workload files, as people save them."""

import pytest

from autotune.errors import InputError
from autotune.measure.request_file import read_requests
from autotune.search.space_file import parse_tune, read_space
from autotune.study.setup.definition import define
from autotune.study.setup.spec import build_spec
from tests.rig import ROOT

SPACE = """knobs:
  max-num-seqs: {min: 8, max: 32, factor: 2}
  env.VLLM_X: [0, 1]
  dtype:
    values: [float16]
    when: {enforce-eager: false}
"""
READERS = {
    "study": ("model: m\nobjective: latency\nargs:\n  enforce-eager: true\n", lambda path: build_spec({}, path)),
    "space": (SPACE, lambda path: read_space(str(path))),
    "workload": ('{"prompt": "é"}\n{"body": {"messages": [{"role": "user", "content": "b"}]}}\n', read_requests),
}


@pytest.mark.parametrize("kind", READERS)
def test_line_ends_marks_and_blank_rows_change_nothing(tmp_path, kind):
    text, read = READERS[kind]
    (clean := tmp_path / "clean").write_text(text)
    (saved := tmp_path / "saved").write_bytes(("\ufeff\n" + text.replace("\n", "\r\n\r\n")).encode())
    assert read(saved) == read(clean)
    saved.write_bytes(text.encode("utf-16"))
    with pytest.raises(InputError, match="not UTF-8"):
        read(saved)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("study", "objectve: latency", "Did you mean objective?"),
        ("study", "concurrency: many", "concurrency: many cannot be used"),
        ("study", "# " + "x" * 2**20, "limit of 1 MiB"),
        ("space", "max-num-seqs: [1]", "Flags go under `knobs:`"),
        ("space", "knobs:\n  a: {min: 1, max: 1000000000}", "the limit is 256"),
        ("space", "knobs:\n  a: !!python/object/apply:os.getcwd []", "line 2"),
        ("space", "a: &a [1, *a]", "limit of 30,000 values"),
        ("workload", '{"prompt": "a"}\n\n{"prompt": }', "line 3"),
        ("workload", '[\n{"prompt": "a"},\n{"text": 1}\n]', "line 3"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, kind, text, message):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=message):
        READERS[kind][1](path)


def test_ranges_conditions_and_json_values(tmp_path):
    (path := tmp_path / "space.yaml").write_text(SPACE)
    knobs = read_space(str(path))
    assert knobs["max-num-seqs"].values == (8, 16, 32) and knobs["env.VLLM_X"].values == ("0", "1")
    assert knobs["dtype"].when == {"enforce-eager": (False,)}
    assert parse_tune(['-sc=null,{"method":"ngram"}'])["speculative-config"].values == (None, {"method": "ngram"})


def test_speculation_is_measured_on_natural_text():
    assert define(build_spec({"model": "m", "space": "speculative"}))[0].workload.natural


def test_a_drafter_beside_the_study_file_is_found_from_any_folder(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "study.yaml").write_text("draft: [small, org/drafter]")
    assert build_spec({}, tmp_path / "study.yaml").draft == (str(tmp_path / "small"), "org/drafter")


@pytest.mark.parametrize("path", sorted(ROOT.glob("studies/[0-9]*.yaml")), ids=lambda path: path.name)
@pytest.mark.slow
def test_the_example_studies_make_a_plan(rig, path):
    assert define(build_spec({}, path))[0].launch.model
    rig.set_model(max_position_embeddings=131072)
    rig.env["FAKE_GPUS"] = "4"
    assert "max-num-seqs" in rig.call("plan", "model", "--config", path, "--vllm", "vllm").stdout
