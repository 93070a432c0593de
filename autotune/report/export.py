"""A trial's launch in the form that the user runs."""

import shlex
from pathlib import Path

from autotune.engine.inherited import with_install
from autotune.engine.speculation import is_synthetic
from autotune.errors import InputError, StudyError
from autotune.launch.launch import Launch
from autotune.launch.replicas import as_replica
from autotune.launch.variables import locates_install
from autotune.launch.write import as_compose, as_script_of_several, as_shell, as_yaml, in_container, not_held
from autotune.report.result import Result
from autotune.report.sacrifices import sacrifice_text
from autotune.report.safety_text import quality_text
from autotune.report.speculation_text import SYNTHETIC
from autotune.report.verdict_text import headline, offer_text, sureness
from autotune.search.history import Trial
from autotune.search.space import describe_settings
from autotune.study.setup.devices import on_cards

FORMS = ("yaml", "shell", "docker", "compose", "source")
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
    """A warning about a trial that has failed or is not confirmed. Empty for any other."""
    if trial.failure:
        return f"Trial {trial.number} failed ({trial.failure.cause}). Do not use it as it is."
    if trial.number in result.confirmed:
        return ""
    if not trial.settings:
        return f"Trial {trial.number} is your own launch. It has served, but is not confirmed by a whole soak."
    return f"Trial {trial.number} is not confirmed: it has not been booted and soaked as it would be deployed."


def conditions(result: Result, trial: Trial) -> str:
    """What shaped the trial's boots beside its launch: the cards, and the variables of the user's shell."""
    gpus, inherited = result.deployment.gpus[: result.problem.gpus(trial.settings)], result.inherited
    numbers = ", ".join(str(gpu.index) for gpu in gpus)
    device = f"{len(gpus)} x {gpus[0].name} (GPU {numbers}, driver {gpus[0].driver})" if gpus else "the CPU"
    env = result.launch(trial).env
    variables = [f"{name}={shlex.quote(value)}" for name, value in inherited.settings.items() if env.get(name) == value]
    variables += [*inherited.of_host, *(f"{name} (not stored)" for name in inherited.unstored)]
    return (
        f"Measured on {device}" + f", with these variables of the shell: {', '.join(variables)}" * bool(variables) + "."
    )


def left_to_edit(result: Result, trial: Trial) -> str:
    """What the trial ran with that `source` does not write into the user's file; empty if nothing."""
    if (replicas := result.replicas(trial)) > 1:
        return f"Trial {trial.number} is {replicas} such servers, each on GPUs of its own. --format shell starts all."
    own, tuned, exported = result.state.definition.launch.container, result.launch(trial), result.exported(trial)
    needs = [f"{name}={shlex.quote(v)}" for name, v in result.inherited.settings.items() if tuned.env.get(name) == v]
    needs += [f"{name} unset" for name in exported.unset]
    if own and (inside := exported.container):
        needs += [f"GPUs {inside.gpus}"] * (inside.gpus not in ("", own.gpus))
        needs += ["8g of shared memory"] * (inside.options != own.options and result.problem.gpus(trial.settings) > 1)
        read = result.state.definition.source_launch
        needs += [f"the mount {m}" for m in inside.mounts if m not in ((read and read.container) or own).mounts]
    elif (cards := exported.env.get("CUDA_VISIBLE_DEVICES")) != tuned.env.get("CUDA_VISIBLE_DEVICES"):
        needs.append(f"CUDA_VISIBLE_DEVICES={cards}")
    return f"Trial {trial.number} also ran with {', '.join(needs)}. Add that by hand." if needs else ""


def left_out(result: Result, trial: Trial, form: str) -> str:
    """What of the user's launch this export lacks; empty if nothing."""
    launch = result.exported(trial)
    lacking = not_held(launch, form)
    if form == "yaml":
        lacking += [f"the secret in --{flag}" for flag, value in launch.args.items() if "${SECRET_" in str(value)]
        lacking += [f"the other {result.replicas(trial) - 1} of its servers"] * (result.replicas(trial) > 1)
        lacking += ["the API key, without which anyone can use the server"] * ("VLLM_API_KEY" in launch.withheld)
    return f"Not held by this format: {', '.join(lacking)}." if lacking else ""


def export(result: Result, trial: Trial, form: str) -> str:
    """The launch as `yaml`, `shell`, `docker` or `compose`."""
    launch, header = result.exported(trial), _header(result, trial)
    header += filter(None, [left_out(result, trial, form)])
    if form == "yaml":
        variables = [f"{name}={shlex.quote(value)}" for name, value in (result.inherited.of_host | launch.env).items()]
        if variables := [*variables, *launch.withheld]:
            header.append(f"YAML cannot hold variables. Set these too, or use the shell script: {' '.join(variables)}")
        return as_yaml(launch, header)
    if launch.container is None and form == "shell":
        launch = with_install(launch, result.inherited)
    elif launch.container is None:
        header.append("The study ran outside a container, so this image has not been tried.")
        launch = _in_official_image(launch, result)
    count, width = result.replicas(trial), result.problem.gpus(trial.settings)
    groups = [result.deployment.gpus[index * width :][:width] for index in range(count)]
    replicas = [as_replica(on_cards(launch, gpus), index) for index, gpus in enumerate(groups)] if count > 1 else []
    if form == "compose":
        return as_compose(launch, header, replicas)
    return as_script_of_several(replicas, header) if replicas else as_shell(launch, header)


def _in_official_image(launch: Launch, result: Result) -> Launch:
    """The launch in vLLM's own image. It keeps the host's models, which it would otherwise download again."""
    deployment, hub = result.deployment, Path.home() / ".cache/huggingface"
    name = "vllm/vllm-openai" + "-cpu" * (not deployment.gpus)
    downloads = {name: value for name, value in result.inherited.of_host.items() if not locates_install(name)}
    launch = in_container(
        launch.but(env=downloads | launch.env), f"{name}:v{deployment.install.version.partition('+')[0]}"
    )
    assert launch.container
    moved = launch.env.keys() & {"HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"}
    container = launch.container.but(
        gpus=launch.container.gpus * bool(deployment.gpus),
        mounts=(*launch.container.mounts, *[f"{hub}:/root/.cache/huggingface"] * (hub.is_dir() and not moved)),
        passed_env=result.inherited.unstored,
    )
    return launch.but(container=container)


def _header(result: Result, trial: Trial) -> list[str]:
    deployment = result.deployment
    lines = [
        f"Tuned by autotune for {result.objective.name}, with vLLM {deployment.install.version}.",
        conditions(result, trial),
        f"Trial {trial.number}: {describe_settings(result.changes(trial))}",
        f"It is {result.replicas(trial)} servers of that size. {NEEDS_BALANCER}" * (result.replicas(trial) > 1),
        SYNTHETIC * is_synthetic(deployment.drafting(trial.settings)),
        deployment.install.image_id and f"Image: {deployment.install.image_id}",
        "Lossy: it keeps numbers at a lower precision than the launch it came from." * result.lossy(trial),
        *([headline(result), sureness(result)] if result.verdict and trial is result.best else []),
        sacrifice_text(result, trial),
        quality_text(quality) if (quality := result.quality(trial)) else "",
        offer_text(result) * (trial is result.candidate),
        caution(result, trial),
    ]
    return [line for line in lines if line]
