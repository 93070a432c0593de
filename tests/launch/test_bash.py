"""Scripts read as bash runs them, or are refused."""

from collections import Counter

import pytest

from autotune.errors import InputError
from autotune.launch.read import read_launch
from benchmarks.bash_agreement import FAULTS, outcome


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "serve.sh").write_text(text)
        return read_launch(tmp_path / "serve.sh")

    return read


@pytest.mark.parametrize("first", [0, 100, 200])
@pytest.mark.slow
def test_random_scripts_agree_with_bash_and_none_of_the_subset_is_refused(tmp_path, first):
    outcomes = [outcome(seed, tmp_path) for seed in range(first, first + 100)]
    assert [evidence for kind, evidence in outcomes if kind in FAULTS] == []
    assert Counter(kind for kind, _ in outcomes)["agreed"] > 70


@pytest.mark.parametrize(
    ("steps", "value"),
    [
        ("f() { local N=16; }; f", 8),
        ("f() { return; N=16; }; f", 8),
        ('G=a; [ "$G" = "*" ] && N=16', 8),
        ("(exit 1) && N=9", 8),
        ("echo a | N=9", 8),
        ("N=9 &", 8),
        ("case a in a) N=1 ;& b) N=2 ;; *) N=3 ;; esac", 2),
        ("for n in 1 2 3; do N=$((N + n)); [ $n = 2 ] && break; done", 11),
        ("while getopts n: o; do N=$OPTARG; done; shift $((OPTIND - 1))", 8),
        ("until curl -s x; do sleep 1; tries=$((tries + 1)); done", 8),
        ("set -euo pipefail; IFS=$'\\n\\t'; trap 'echo failed' ERR; mkdir -p logs", 8),
        ("if nvidia-smi; then PY=python3; else PY=python; fi; $PY fetch.py", 8),
        ('main() { N=4; }; if [[ "${BASH_SOURCE[0]}" == "$0" ]]; then main "$@"; fi', 4),
        ("[ -f none.env ] && source none.env", 8),
        ('die() { echo "$1"; exit 1; }; T=${HF_TOKEN:-}; [ -n "$T" ] || die no; [ $# -gt 0 ] || die usage', 8),
    ],
)
def test_a_value_is_the_one_that_bash_gives(read, steps, value):
    assert read(f"N=8\n{steps}\nvllm serve m --seed $N")[0].args == {"seed": value}


@pytest.mark.parametrize(
    ("steps", "why"),
    [
        ("f() { nvidia-smi || return; N=16; }; f", "depends on a condition"),
        ("ls /none && N=9", "depends on a condition"),
        ("trap 'N=9' ERR; nvidia-smi", "depends on a condition"),
        ("trap 'N=9' DEBUG", "trap"),
        ("declare -n M=N; M=9", "not followed"),
        ("read N", "read from input"),
        ("select N in 1 2; do break; done", "`select` is not followed"),
        ("echo N=9 >made.sh; source made.sh", "made.sh"),
        ("true && exit 0", "the script ends here"),
    ],
)
def test_what_could_reach_the_launch_unseen_is_refused_with_its_line_and_the_way_out(read, steps, why):
    with pytest.raises(InputError, match=f"ine 2: .*{why}.*import --running"):
        read(f"N=8\n{steps}\nvllm serve m --seed $N")


def test_a_guard_against_a_missing_variable_is_said(read):
    assert "Line 1: in an empty environment" in read('[ -z "$CONDA_PREFIX" ] && exit 1\nvllm serve m')[1][0]


@pytest.mark.parametrize(
    ("command", "env"),
    [("env -u A", {"B": "2"}), ("env -i C=3", {"C": "3"}), ("sudo", {}), ("sudo -E -u me", {"A": "1", "B": "2"})],
)
def test_wrappers_remove_the_variables_that_they_would(read, command, env):
    assert read(f"export A=1 B=2\n{command} vllm serve m")[0].env == env


def test_a_config_that_the_script_writes_is_not_read_from_an_earlier_run(read, tmp_path):
    (tmp_path / "c.yaml").write_text("model: old\n")
    with pytest.raises(InputError, match=r"writes .*c\.yaml as it runs"):
        read("cat >c.yaml <<END\nmodel: new\nEND\nvllm serve --config c.yaml")


@pytest.mark.parametrize(
    "text", ["f() { f; f; }; f", "while :; do A+=(a b); for a in ${A[@]}; do :; done; done", "a " * 10**5]
)
def test_a_script_without_end_is_refused(read, text):
    with pytest.raises(InputError, match=r"too deeply|too long|ends here"):
        read(f"{text}\nvllm serve m")


def test_arithmetic_that_fails_in_bash_is_refused(tmp_path):
    (path := tmp_path / "serve.sh").write_text('vllm serve m --seed "$(N=$((08)); echo 1)"')
    with pytest.raises(InputError, match="line 1"):
        read_launch(path)


def test_a_launch_with_too_many_values_is_refused(tmp_path):
    (path := tmp_path / "serve.sh").write_text(f"vllm serve m --hf-overrides '{{\"a\": {[0] * 20_000}}}'")
    with pytest.raises(InputError, match="limit of 10,000 values"):
        read_launch(path)


@pytest.mark.parametrize(
    "lines", ["declare -i N; A=1", "f() { export A; }; A=1; A=2 f", 'L=(p1 p2); IFS=,; A="${L[@]#p}"']
)
def test_what_bash_treats_specially_is_refused(tmp_path, lines):
    (path := tmp_path / "serve.sh").write_text(f'{lines}\nvllm serve m --served-model-name "$A"')
    with pytest.raises(InputError, match="line 1"):
        read_launch(path)
