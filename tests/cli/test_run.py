"""Whole studies, through the command line."""

import csv
import io
import json
import subprocess

import pytest

from autotune.launch.read import read_launch
from autotune.study.storage.store import Store
from tests.rig import SMALL_LOAD

EAGER = ["--tune", "enforce-eager=true,false", "--", "--enforce-eager"]


def test_a_launch_left_on_eager_is_moved_off_it_and_proved(rig):
    output = rig.run(*EAGER).stdout
    study = rig.show()
    assert study["best"]["settings"] == {"enforce-eager": False} and study["best"]["confirmed"]
    assert study["gain"]["low"] > 1.3 and study["verdict"] == "proved"
    assert "the default; change it with --budget" in output and "\x1b" not in output
    assert "vllm serve --config study/best.yaml" in output
    assert read_launch(rig.folder / "study/best.yaml")[0].args == {}
    confirming = rig.boots()[2:]
    assert [bool(boot["args"].get("enforce-eager")) for boot in confirming[:2]] == [False, True]
    assert not any(b["args"].keys() & {"scheduler-cls", "worker-extension-cls"} for b in confirming)
    assert not any("VLLM_WORKER_MULTIPROC_METHOD" in boot["env"] for boot in confirming[:2])
    assert {boot["args"]["host"] for boot in rig.boots()} == {"127.0.0.1"}

    boots = len(rig.boots())
    assert "has finished" in rig.run(*EAGER).stdout and len(rig.boots()) == boots
    assert "another study" in rig.run("--seed", "5", *EAGER, code=2).stderr


@pytest.mark.parametrize(("extra", "search_boots"), [([], 1), (["--boot-each"], 4)])
@pytest.mark.slow
def test_one_boot_screens_the_batch_limits(rig, extra, search_boots):
    rig.env["FAKE_STEP"] = "0.04"
    rig.run("--tune", "max-num-seqs=1,2,4", *extra)
    study = rig.show()
    assert {trial["settings"].get("max-num-seqs") for trial in study["trials"]} == {None, 1, 2, 4}
    assert sum(boot["confirms"] is None for boot in study["boot_details"]) == search_boots
    assert study["best"]["number"] == 0 and "already the best" in study["summary"]
    assert [t["status"] for t in study["trials"] if t["settings"].get("max-num-seqs") == 1] == ["abandoned"]


@pytest.mark.parametrize(
    ("variable", "notice"), [("FAKE_NEW_SCHEDULER", "a boot of its own"), ("FAKE_NO_FORK", "imports it anew")]
)
@pytest.mark.slow
def test_a_shortcut_that_does_not_work_is_dropped_without_blame(rig, variable, notice):
    rig.env[variable] = "1"
    output = rig.run("--tune", "max-num-seqs=2,4", "--", "--max-num-seqs", "1").stdout
    study = rig.show()
    assert notice in output and not any(trial["cause"] for trial in study["trials"])
    assert study["best"]["settings"]["max-num-seqs"] == 4


@pytest.mark.parametrize("words", [["linear-backend=auto,marlin", "--boot-each"], ["enforce-eager=false,true"]])
@pytest.mark.slow
def test_a_triton_kernel_is_built_once_for_all_compilations_and_their_plain_boots(rig, words):
    rig.run("--tune", *words)
    logs = [path.read_text() for path in sorted((rig.folder / "study/logs").iterdir())]
    assert len(logs) > 2 and not any(boot["cause"] for boot in rig.show()["boot_details"])
    assert ["Triton builds" in log for log in logs] == [True] + [False] * (len(logs) - 1)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "sign"), [("late_kernel", "Triton builds packed_"), ("late_variants", "CuTeDSL")])
def test_a_load_in_which_a_kernel_was_built_is_measured_again(rig, fault, sign):
    rig.fault(fault, when={"linear-backend": "marlin"})
    rig.run("--tune", "linear-backend=auto,marlin", "--output-tokens", "32", "--requests", "8", "--concurrency", "8")
    assert sign in (rig.folder / "study/logs/boot-1.log").read_text()
    trial = Store.open(rig.folder / "study").load().history.trials[1]
    assert trial.status == "complete" and all(load.seconds < 2 for load in trial.measurements)


@pytest.mark.slow
def test_a_context_that_does_not_fit_is_repaired_and_then_kept(rig):
    rig.set_model(max_position_embeddings=131072)
    output = rig.run("--tune", "linear-backend=auto,marlin").stdout
    study = rig.show()
    assert study["baseline"]["cause"] == "kv_cache_too_small" and "Your launch failed" in output
    assert 100_000 < study["reference"]["context"] == study["best"]["context"] < 131072


@pytest.mark.slow
def test_a_variable_that_the_winner_needs_goes_into_the_script(rig):
    rig.env["FAKE_STEP"] = "0.02"
    output = rig.run("--tune", "linear-backend=auto,marlin").stdout
    assert "bash study/best.sh" in output
    assert "VLLM_TEST_FORCE_FP8_MARLIN=1" in (rig.folder / "study/best.yaml").read_text()
    assert read_launch(rig.folder / "study/best.sh")[0].env["VLLM_TEST_FORCE_FP8_MARLIN"] == "1"


@pytest.mark.slow
def test_context_is_maximised_proved_and_fast_enough(rig):
    rig.set_model(max_position_embeddings=262144, fake_weights_gib=18)
    output = rig.call(
        "run", "model", "--out", "study", "--objective", "context", "--", "--max-model-len", "8192"
    ).stdout
    study = rig.show()
    best = study["best"]
    assert best["score"] == best["settings"]["max-model-len"] > 100_000 and best["confirmed"] and best["lossy"]
    assert (
        not best["settings"].get("enforce-eager") and "gives up some precision" in output and "keeping 50% of" in output
    )
    assert study["best_lossless"] and not study["best_lossless"]["lossy"]
    # How many boots go to ties afterwards depends on their timing, so only the way to the gain is counted.
    assert any((trial["score"] or 0) > 70_000 for trial in study["trials"][:5])
    assert all(trial["score"] > 30_000 for trial in study["trials"][1:] if trial["score"]), "a boot was wasted"
    assert study["boots"] < 25


@pytest.mark.parametrize("fault", ["garbage", "garbage_after_load", "bad_tool"])
@pytest.mark.slow
def test_a_fast_setting_with_wrong_answers_cannot_win(rig, fault):
    rig.env["FAKE_STEP"] = "0.015"  # Only a trial that leads is soaked, and a busy host can hide a lead of 10 ms.
    rig.fault(fault, {"linear-backend": "marlin"})
    rig.run("--tune", "linear-backend=auto,marlin", "--", "--tool-call-parser", "hermes")
    study = rig.show()
    assert [trial["cause"] for trial in study["trials"]] == [None, "wrong_output"]
    assert study["best"]["number"] == 0


@pytest.mark.slow
def test_speculation_is_tried_on_natural_text_and_kept_from_breaking_tools(rig):
    rig.env |= {"FAKE_ACCEPTED": "0.9", "FAKE_STEP": "0.01"}
    rig.fault("bad_tool", {"speculative-config": {"method": "mtp", "num_speculative_tokens": 3}})
    rig.set_model(num_nextn_predict_layers=1)
    output = rig.run("--space", "speculative", "--trials", 2, "--", "--tool-call-parser", "hermes").stdout
    study = rig.show()
    assert [trial["cause"] for trial in study["trials"]] == [None, "wrong_output"] and "natural" in output
    assert study["best"]["number"] == 0


@pytest.mark.slow
def test_a_degenerate_baseline_is_pointed_out(rig):
    rig.fault("garbage")
    assert "cannot predict plain English" in rig.run("--trials", "1").stdout


@pytest.mark.slow
def test_a_finalist_that_crashes_on_its_plain_boot_is_not_recommended(rig):
    rig.fault("crash", boots=[2])
    rig.run(*EAGER)
    study = rig.show()
    assert study["trials"][1]["cause"] == "runtime_oom" and study["best"]["number"] == 0
    assert "the best that was proved" in study["summary"]


@pytest.mark.slow
def test_a_baseline_that_crashes_on_its_plain_boot_is_not_said_to_be_repaired(rig):
    rig.fault("crash", boots=[3])
    assert "The baseline failed, so no gain" in rig.run(*EAGER).stdout


@pytest.mark.slow
def test_a_baseline_that_crashes_last_of_all_is_repaired(rig):
    rig.env["FAKE_STEP"] = "0.04"
    rig.fault("crash", boots=[1])
    rig.run("--tune", "max-num-seqs=1")
    study = rig.show()
    assert [trial["status"] for trial in study["trials"]][:2] == ["failed", "abandoned"] and study["best"]["confirmed"]


@pytest.mark.slow
def test_a_wider_winner_is_exported_with_the_gpus_that_it_needs(rig):
    rig.env |= {"FAKE_GPUS": "2", "FAKE_STEP": "0.01"}
    (rig.folder / "serve.sh").write_text("CUDA_VISIBLE_DEVICES=1 vllm serve model\n")
    rig.run("--from", "serve.sh", "--gpu", "0,1", "--tune", "tensor-parallel-size=1,2")
    assert read_launch(rig.folder / "study/best.sh")[0].env["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert 'CUDA_VISIBLE_DEVICES="0,1" vllm' in rig.call("export", "study", "--format", "source").stdout


@pytest.mark.slow
def test_limits_that_nothing_meets_show_the_nearest_miss(rig):
    output = rig.run("--slo", "ttft_p95<=1ms", *EAGER, code=1).stdout
    assert "nearest is trial 1" in output and not (rig.folder / "study/best.yaml").exists()


@pytest.mark.slow
def test_latency_objective_on_the_users_own_requests(rig):
    rows = [{"prompt": "one two"}, {"messages": [{"role": "user", "content": "hi"}]}, {"prompt": "word " * 5000}]
    (rig.folder / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ["--workload", "own.jsonl", "--output-tokens", "16", "--requests", "8", "--rate", "100"]
    output = rig.call("run", "model", "--out", "study", "--objective", "latency", *options, *EAGER).stdout
    study = rig.show()
    assert study["best"]["number"] == 1 and study["best"]["score"] < study["baseline"]["score"]
    assert "1 of the file's requests: not sent, since they do not fit" in output


@pytest.mark.slow
def test_what_no_setting_cures_stops_the_study(rig):
    rig.fault("logs/gated_model")
    assert "HF_TOKEN" in rig.run(code=1).stdout
    assert len(rig.show()["trials"]) == 1

    del rig.env["FAKE_FAULTS"]
    assert "Your launch is the only one tried" in rig.run("--trials", "2").stdout


@pytest.mark.slow
def test_the_users_file_comes_back_tuned_and_secrets_stay_in_it(rig):
    script = "export HF_TOKEN=token-of-mine\n# mine\nvllm serve model \\\n"
    script += "  --enforce-eager \\\n  --swap-space 4 \\\n  --api-key key-of-mine\n"
    (rig.folder / "serve.sh").write_text(script)
    words = rig.run_words("--from", "serve.sh", "--tune", "enforce-eager=true,false")
    output = rig.call(words[0], *words[2:]).stdout
    assert "Dropped --swap-space" in output and rig.boots()[0]["env"]["HF_TOKEN"] == "token-of-mine"
    rig.call("report", "study")
    stored = b"".join(path.read_bytes() for path in (rig.folder / "study").rglob("*") if path.is_file())
    assert b"of-mine" not in stored and "of-mine" not in output

    exported = rig.call("export", "study", "--format", "source")
    assert exported.stdout == script.replace("  --enforce-eager \\\n  --swap-space 4 \\\n", "")
    assert "-  --enforce-eager" in exported.stderr and "of-mine" not in exported.stderr
    assert "--force" in rig.call("export", "study", "--format", "source", "-o", "serve.sh", code=2).stderr
    refused = subprocess.run(["bash", "study/best.sh"], cwd=rig.folder, env=rig.env, capture_output=True, text=True)
    assert "HF_TOKEN: set it" in refused.stderr


@pytest.mark.slow
def test_text_stays_text_in_the_csv(rig):
    rig.env["FAKE_SLOW_WITHOUT"] = "NOTE"
    rig.run("--tune", "env.NOTE==1+1,@x", "--trials", "2")
    rows = list(csv.DictReader(io.StringIO(rig.call("show", "study", "--csv").stdout)))
    assert rows[1]["env.NOTE"] in ("'=1+1", "'@x")


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (["no/such-model"], {}, "not a folder here"),
        (["./missing"], {}, "does not exist"),
        (["model", "--gpu", "7"], {}, "no single GPU '7'"),
        (["model", "--gpu", "0"], {"FAKE_BUSY": "0"}, "GPU 0 is busy"),
        (["model", "--tune", "max-num-seq-s=1,2"], {}, "Did you mean max-num-seqs?"),
        (["model", "--tune", "max-num-seqs=0"], {}, "at least 1"),
        (["model", "--pin", "nonsense"], {}, "no flag --nonsense"),
        (["model", "--vllm", "nowhere"], {}, "vLLM was not found"),
        (["model", "--budget", "8"], {}, "give a unit"),
        (["model", "--slo", "fast"], {}, "ttft_p95<=2s"),
        (["model", "--concurrency", "0"], {}, "--concurrency 0"),
        (["model", "--prompt-tokens", "9000"], {}, "does not fit the context"),
        (["model", "--max-model-len", "9"], {}, "go after --"),
        (["model", "--", "--max-modle-len", "9"], {}, "Did you mean --max-model-len?"),
        (["model", "--", "-tp", "2"], {}, "needs 2 GPUs"),
    ],
)
def test_bad_input_is_refused_before_any_boot(rig, words, env, message):
    rig.env |= env
    assert message in rig.call("run", *words, code=2).stderr
    assert not rig.boots() and not (rig.folder / "studies").exists()


def test_plan_says_what_is_left_out_and_why(rig):
    rig.env |= {"FAKE_GPUS": "3", "FAKE_GPU_NAMES": "Big,Big,Small"}
    output = rig.call("plan", "model", "--lossless", "--pin", "max-num-seqs").stdout
    for reason in ("has no experts", "on SM 89", "--lossless is set", "pinned", "Left out: GPU 2", "more GPUs"):
        assert reason in output
    assert not rig.boots()


@pytest.mark.slow
def test_settings_equal_in_effect_are_not_booted_and_the_summary_says_so(rig):
    rig.run("--tune", "attention-backend=FLASH_ATTN")
    assert len(rig.show()["trials"]) == 1 and "FLASH_ATTN: is what vLLM chooses by itself" in rig.in_full()


@pytest.mark.slow
def test_a_confirming_boot_that_sends_only_keep_alives_ends_with_the_budget(rig):
    rig.fault("keep_alive", boots=[2])
    rig.run("--budget", "30s", *EAGER)
    study = rig.show()
    assert study["verdict"] == "inconclusive" and study["best"]["number"] == 0 and study["seconds"] < 45


@pytest.mark.slow
def test_a_printed_command_is_not_wrapped_and_plan_gives_an_estimate(rig):
    rig.env["COLUMNS"], folder = "40", "a-study-with-a-name-that-is-much-longer-than-the-terminal-is-wide"
    output = rig.call("run", "model", "--out", folder, *SMALL_LOAD, "--trials", "1").stdout
    assert f"\n  autotune resume {folder} --" in output
    assert "Estimate" in rig.call("plan", "model").stdout


@pytest.mark.slow
def test_a_long_context_is_priced_by_a_longer_prompt_than_the_workload_has(rig):
    rig.set_model(max_position_embeddings=131_072, num_hidden_layers=4)
    rig.env["FAKE_STEP"] = "0.02"
    rows = (json.dumps({"prompt": [number + 5] * 16, "max_tokens": 4}) for number in range(16))
    (rig.folder / "tiny.jsonl").write_text("\n".join(rows))
    options = ["--workload", "tiny.jsonl", "--concurrency", "4", "--budget", "90s", "--out", "study"]
    rig.call("run", "model", *options, *EAGER)
    history = Store.open(rig.folder / "study").load().history
    assert max(history.boots[0].by_depth) > 500 and rig.show()["best"]["confirmed"]
