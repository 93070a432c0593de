"""The help, the live view and the summary, as a terminal of 80 columns and 24 lines shows them."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import click
import pytest

from autotune.cli.main import cli
from autotune.report.result import Result
from autotune.report.summary import summarize
from autotune.report.verdict_text import missed_text
from autotune.search.history import Trial
from benchmarks.simulation.scenarios import SCENARIOS
from tests.rig import ROOT, SMALL_LOAD, wait_for
from tests.search.test_layouts import study

EAGER = ["--tune", "enforce-eager=true,false", "--", "--enforce-eager"]


def in_terminal(rig, *words):
    """All that the command draws, without the codes that steer the terminal."""
    screen, inside = pty.openpty()
    fcntl.ioctl(inside, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    rig.env = {name: value for name, value in rig.env.items() if name not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    process, drawn = rig.start(*words, stdin=inside, stdout=inside, stderr=inside), b""
    os.close(inside)
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as output:
        while chunk := output.read(2**16):
            drawn += chunk
    process.wait()
    return re.sub(r"\r+\n?", "\n", re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", drawn.decode()))


def too_wide(text):
    """The lines that the terminal would break. A command stays whole to be copied, and so does one long word."""
    wide = (line for line in text.splitlines() if len(line) > 80 and len(line.split()) > 1)
    return [line for line in wide if not line.startswith(("  autotune ", "  vllm ", "  bash "))]


def help_of(command):
    return command.get_help(click.Context(command, info_name="autotune", terminal_width=78))


def test_the_help_lists_the_commands_in_the_order_of_use_with_examples_that_parse():
    text = help_of(cli)
    assert re.findall(r"^  (\w+)  ", text, re.MULTILINE)[:3] == ["run", "plan", "show"] and not too_wide(text)
    for name, command in cli.commands.items():
        assert f"autotune {name} " in text and command.example in (own := help_of(command)) and not too_wide(own)
        assert not re.search(r"\w-\n", own), "an option's name is broken"
        assert {word for word in command.example.split(" -- ")[0].split() if word[0] == "-"} <= set(
            own.replace(",", "").split()
        )


def test_the_help_of_run_is_in_groups_and_explains_each_objective():
    text = help_of(cli.commands["run"])
    assert re.findall(r"^(\w.*):$", text, re.MULTILINE)[:3] == ["Example", "Common options", "Your launch"]
    assert re.findall(r"^ +(\w+): the .*\.$", text, re.MULTILINE) == ["throughput", "latency", "context", "capacity"]


def test_the_reference_of_options_is_that_of_the_command_line():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/reference.py"], text=True)
    assert (ROOT / "docs/options.md").read_text() == generated, "run: python scripts/reference.py > docs/options.md"


@pytest.mark.slow
def test_the_live_view_and_the_summary_in_a_terminal(rig):
    rig.env |= {"FAKE_BOOT": "3", "FAKE_STEP": "0.01"}
    (rig.folder / "serve.sh").write_text("vllm serve model --enforce-eager\n")
    drawn = in_terminal(rig, "run", "--from", "serve.sh", "--out", "study", *SMALL_LOAD, *EAGER[:2])
    assert not too_wide(drawn)
    assert re.search(r"^Measuring your launch: \S+ left of 1h00m", drawn, re.MULTILINE)
    assert re.search(r"^  GPU 0  boot 0, loading weights 50% \(\ds\)", drawn, re.MULTILINE)
    assert re.search(
        r"^Confirming: .*\n.*\nLeading\n  trial 1 +[\d,]+ tok/s, \d\.\d\dx +enforce-eager=false\n  baseline",
        drawn,
        re.MULTILINE,
    )

    summary = drawn[drawn.index("Run this:") :]
    order = [
        "vllm serve --config study/best.yaml",
        "95% interval",
        "Verdict",
        "enforce-eager",
        "It gives up",
        "--force",
    ]
    assert sorted(order, key=summary.index) == order and len(summary.splitlines()) < 24
    assert "Not tried" not in summary and not too_wide(
        in_terminal(rig, "show", "study") + in_terminal(rig, "plan", "model")
    )


@pytest.mark.slow
def test_a_log_can_be_followed_while_its_boot_runs_and_keeps_secrets(rig):
    rig.env["HF_TOKEN"] = "token-of-mine"
    rig.fault("hang_boot")
    driver, log = rig.start(*rig.run_words()), rig.folder / "study/logs/boot-0.log"
    wait_for(lambda: log.exists() and "Token from the environment" in log.read_text())
    followed = log.stat().st_ino
    assert "of-mine" not in log.read_text()
    driver.terminate()
    driver.communicate()
    assert log.stat().st_ino == followed and log.read_text().count("Token from the environment") == 1


def test_weights_that_do_not_fit_are_named_by_plan_and_by_the_summary(rig):
    rig.set_model(fake_weights_gib=230)
    (rig.folder / "model/model.safetensors").open("wb").truncate(230 * 2**30)
    assert "the weights alone do not fit" in rig.call("plan", "model").stdout
    output = rig.run(code=1).stdout
    assert "Try lowering" not in output, "vLLM's own advice is wrong here"
    assert "Your launch fails (weights_oom)" in output and "smaller checkpoint" in output and "not tell" not in output


def test_errors_name_the_next_command(rig):
    assert "autotune bench --url http://127.0.0.1:8000" in rig.call("compare", "http://127.0.0.1:8000", code=2).stderr
    assert "autotune sweep" in rig.call("run", "--workload", "chat", "--workload", "batch", code=2).stderr
    rig.set_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "autotune run --from serve.sh" in rig.call("plan").stdout


def test_a_missed_limit_is_said_in_plain_words():
    trial = Trial(number=0, settings={}, boot=0, score=1, violations={"context": 0.6931, "ttft_p95<=2s": 0.0953})
    assert missed_text(trial) == "the required context (it has 50% of it) and the limit ttft_p95<=2s by 10%"


def test_a_winner_on_more_gpus_is_set_against_replicas():
    state, _ = study(SCENARIOS["defaults are best"]._replace(cards=4), 1800, tune="tensor-parallel-size=1,4")
    costs = " ".join(summarize(Result(state), ROOT).costs)
    assert state.best.settings == {"tensor-parallel-size": 4}
    assert "throughput for each GPU" in costs and "4 replicas of trial 0 should give about" in costs
