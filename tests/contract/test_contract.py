"""The product's claims about vLLM, against the source of each release."""

import shutil

import pytest

from tests.contract.claims import EXPECTED, broken_claims, claims
from tests.contract.source import Source, fetch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("release", EXPECTED["releases"])
def test_a_release_has_all_that_is_relied_on(release, tmp_path):
    source = Source(fetch(release), release)
    assert broken_claims(source) == []
    if release == EXPECTED["releases"][-1]:
        listed = {claim for table in ("from", "gone_in") for group in EXPECTED[table].values() for claim in group}
        assert listed <= claims(source).keys()
        assert broken_claims(Source(renamed(source.folder, tmp_path / "vllm"), "0.37.0")) == [
            "flag enforce-eager",
            "log Available KV cache memory: <kv_available_gib> GiB",
            "metric vllm:num_preemptions_total",
            r"hook Scheduler self\.max_num_scheduled_tokens\b.* =",
        ]


def renamed(folder, copy):
    for path in shutil.copytree(folder, copy).rglob("*.py"):
        text = changed = path.read_text()
        for old in ("--enforce-eager", "Available KV cache memory", "num_preemptions", "self.max_num_scheduled_tokens"):
            changed = changed.replace(old, old[:-1] + "X")
        if changed != text:
            path.write_text(changed)
    return copy
