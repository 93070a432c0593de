"""A trial's launch in the form that the user runs."""

import shlex

from autotune.engine.speculation import is_synthetic
from autotune.errors import InputError, StudyError
from autotune.launch.launch import Launch
from autotune.launch.replicas import as_replicas
from autotune.launch.write import as_compose, as_script_of_several, as_shell, as_yaml, in_container, not_held
from autotune.report.result import Result
from autotune.report.source_export import tuned_source
from autotune.report.speculation_text import SYNTHETIC
from autotune.report.verdict_text import headline, sureness
from autotune.search.history import Trial
from autotune.search.space import describe_settings

NEEDS_BALANCER = "Each has a port of its own, so they need a load balancer in front, such as nginx or LiteLLM."


def chosen_trial(result: Result, number: int | None) -> Trial:
    trials = result.history.trials
    if number is None:
        if result.best is None:
            raise StudyError("This study has no usable trial to export. `autotune show` says why.")
        return result.best
    if not 0 <= number < len(trials):
        raise InputError(f"--trial {number}: the study has {len(trials)} trials, numbered from 0.")
    return trials[number]


def caution(result: Result, trial: Trial) -> str:
    """Empty for a trial that has been proved."""
    if trial.failure:
        return f"Trial {trial.number} failed ({trial.failure.cause}). Do not use it as it is."
    return (
        ""
        if trial.number in result.confirmed
        else f"Trial {trial.number} is not confirmed: no plain boot has proved it."
    )


def left_to_edit(result: Result, trial: Trial) -> str:
    """What a trial on several GPUs needs of its container, which `source` does not write; empty if nothing."""
    if (replicas := result.replicas(trial)) > 1:
        return f"Trial {trial.number} is {replicas} such servers, each on GPUs of its own. --format shell starts all."
    own, tuned = result.deployment.launch.container, result.launch(trial).container
    if not own or not tuned or (result.problem.gpus(trial.settings) == 1 and tuned.gpus == own.gpus):
        return ""
    needs = [f"GPUs {tuned.gpus}"] * (tuned.gpus != own.gpus) + ["8g of shared memory"] * (tuned.options != own.options)
    return f"Trial {trial.number} ran with {' and '.join(needs)}. Give that to the container by hand." if needs else ""


def left_out(result: Result, trial: Trial, form: str) -> str:
    """What of the user's launch this export lacks; empty if nothing."""
    launch = result.launch(trial)
    lacking = not_held(launch, form)
    if form == "yaml":
        lacking += [f"the secret in --{flag}" for flag, value in launch.args.items() if "${SECRET_" in str(value)]
        lacking += [f"the other {result.replicas(trial) - 1} of its servers"] * (result.replicas(trial) > 1)
        lacking += ["the API key, without which anyone can use the server"] * ("VLLM_API_KEY" in launch.withheld)
    return f"Not held by this format: {', '.join(lacking)}." if lacking else ""


def export(result: Result, trial: Trial, form: str) -> str:
    launch, header = result.launch(trial), _header(result, trial)
    if form == "source":
        return tuned_source(result.state, launch)
    header += filter(None, [left_out(result, trial, form)])
    if form == "yaml":
        if variables := [*(f"{name}={shlex.quote(value)}" for name, value in launch.env.items()), *launch.withheld]:
            header.append(f"YAML cannot hold variables. Set these too, or use the shell script: {' '.join(variables)}")
        return as_yaml(launch, header)
    if form != "shell" and launch.container is None:
        header.append("The study ran outside a container, so this image has not been tried.")
        launch = in_container(launch, f"vllm/vllm-openai:v{result.deployment.install.version.partition('+')[0]}")
    replicas = _replicas(result, trial, launch)
    if form == "compose":
        return as_compose(launch, header, replicas)
    return as_script_of_several(replicas, header) if replicas else as_shell(launch, header)


def _replicas(result: Result, trial: Trial, launch: Launch) -> list[Launch]:
    """It is empty for a single server."""
    if (count := result.replicas(trial)) == 1:
        return []
    gpus, width = result.deployment.gpus, result.problem.gpus(trial.settings)
    groups = [[gpu.uuid if gpu.wsl else str(gpu.index) for gpu in gpus[n * width :][:width]] for n in range(count)]
    return as_replicas(launch, groups, by_cuda=any(gpu.wsl for gpu in gpus))


def _header(result: Result, trial: Trial) -> list[str]:
    deployment, gpus = result.deployment, result.problem.gpus(trial.settings)
    device = f"{gpus} x {deployment.gpus[0].name}" if deployment.gpus else "the CPU"
    lines = [
        f"Tuned by autotune for {result.objective.name}, on {device} with vLLM {deployment.install.version}.",
        f"Trial {trial.number}: {describe_settings(result.changes(trial))}",
        f"It is {result.replicas(trial)} servers of that size. {NEEDS_BALANCER}" * (result.replicas(trial) > 1),
        SYNTHETIC * is_synthetic(deployment.drafting(trial.settings)),
        deployment.install.image_id and f"Image: {deployment.install.image_id}",
        "Lossy: it keeps numbers at a lower precision than the launch it came from." * result.lossy(trial),
        *([headline(result), sureness(result)] if result.verdict and trial is result.best else []),
        caution(result, trial),
    ]
    return [line for line in lines if line]
