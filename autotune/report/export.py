"""A trial's launch in the form that the user runs."""

import shlex
from pathlib import Path

from autotune.engine.spelling import adapt_launch, full_flag_name
from autotune.errors import InputError, StudyError
from autotune.launch.launch import Launch
from autotune.launch.read import read_launch
from autotune.launch.rewrite import rewrite_source
from autotune.launch.secrets import withhold_secrets
from autotune.launch.write import as_compose, as_docker, as_shell, as_yaml, in_container
from autotune.report.result import Result
from autotune.report.verdict_text import headline, sureness
from autotune.search.history import Trial
from autotune.search.space import describe_settings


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
    own, tuned = result.deployment.launch.container, result.launch(trial).container
    if not own or not tuned or result.problem.gpus(trial.settings) == 1:
        return ""
    needs = [f"GPUs {tuned.gpus}"] * (tuned.gpus != own.gpus) + ["8g of shared memory"] * (tuned.options != own.options)
    return f"Trial {trial.number} ran with {' and '.join(needs)}. Give that to the container by hand." if needs else ""


def export(result: Result, trial: Trial, form: str) -> str:
    launch, header = result.launch(trial), _header(result, trial)
    if form == "source":
        return _source(result, launch)
    if form == "yaml":
        if variables := [*(f"{name}={shlex.quote(value)}" for name, value in launch.env.items()), *launch.withheld]:
            header.append(f"YAML cannot hold variables. Set these too, or use the shell script: {' '.join(variables)}")
        return as_yaml(launch, header)
    if form == "shell":
        return as_shell(launch, header)
    if launch.container is None:
        header.append("The study ran outside a container, so this image has not been tried.")
        launch = in_container(launch, f"vllm/vllm-openai:v{result.deployment.install.version.partition('+')[0]}")
    return as_docker(launch, header) if form == "docker" else as_compose(launch, header)


def write_best(result: Result, folder: Path) -> None:
    """Only what has been proved is written."""
    for name, form in (("best.yaml", "yaml"), ("best.sh", "shell")):
        if result.best is None or result.verdict is None:
            (folder / name).unlink(missing_ok=True)
            continue
        try:
            (folder / name).write_text(export(result, result.best, form), encoding="utf-8")
        except OSError as error:
            raise StudyError(f"Cannot write {folder / name}: {error.strerror}. Free some space, and resume.") from None
        if form == "shell":
            (folder / name).chmod(0o755)


def run_command(launch: Launch, folder: Path) -> str:
    if launch.env or launch.withheld or launch.container or launch.directory or launch.activate:
        return shlex.join(["bash", str(folder / "best.sh")])
    return shlex.join([*(launch.command or ["vllm"]), "serve", "--config", str(folder / "best.yaml")])


def _header(result: Result, trial: Trial) -> list[str]:
    deployment, gpus = result.deployment, result.problem.gpus(trial.settings)
    device = f"{gpus} x {deployment.gpus[0].name}" if deployment.gpus else "the CPU"
    lines = [
        f"Tuned by autotune for {result.objective.name}, on {device} with vLLM {deployment.install.version}.",
        f"Trial {trial.number}: {describe_settings(trial.settings)}",
        deployment.install.image_id and f"Image: {deployment.install.image_id}",
        "Lossy: it keeps numbers at a lower precision than the launch it came from." * result.lossy(trial),
        *([headline(result), sureness(result)] if result.verdict and trial is result.best else []),
        caution(result, trial),
    ]
    return [line for line in lines if line]


def _source(result: Result, tuned: Launch) -> str:
    definition, install = result.state.definition, result.deployment.install
    if not definition.source:
        raise InputError("--format source needs a study that was started with --from FILE. Use yaml or shell.")
    path = Path(definition.source)
    typed = withhold_secrets(read_launch(path, definition.service)[0])[0]
    if Path(typed.model).name != Path(tuned.model).name:
        raise InputError(f"{path} now starts {typed.model}, and the study tuned {tuned.model}. Use another --format.")
    own = adapt_launch(typed, install)[0].args
    changes = {name: tuned.args.get(name) for name in {**own, **tuned.args} if own.get(name) != tuned.args.get(name)}
    # Flags that this vLLM refuses go, and so do other spellings of those that change.
    stale = [name for name in typed.args if name not in own and full_flag_name(name, install) in (None, *changes)]
    env = {
        name: tuned.env.get(name) for name in {**typed.env, **tuned.env} if typed.env.get(name) != tuned.env.get(name)
    }
    return rewrite_source(path, definition.service, changes | dict.fromkeys(stale), env)
