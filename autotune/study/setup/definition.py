"""What a study is, apart from its budget and before the machine has been looked at."""

import math
import os
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from autotune.engine import knobs
from autotune.errors import InputError
from autotune.launch.flags import parse_flags
from autotune.launch.launch import Launch
from autotune.launch.paths import with_absolute_paths, with_mounts
from autotune.launch.read import expand_config, parse_variables, read_launch
from autotune.launch.secret_signs import is_harmless, is_secret
from autotune.launch.secrets import secret_variable, withhold_secrets
from autotune.launch.write import in_container, not_held
from autotune.measure.slo import Slo
from autotune.measure.workload import DEFAULT_CONCURRENCY, Span, Workload, WorkloadOptions, build_workload
from autotune.record import Record
from autotune.search.objective import AnyObjective, Objective, objective_class
from autotune.search.space import Knob
from autotune.search.space_file import knob_name, parse_tune, read_space
from autotune.study.setup.spec import StudySpec, reading
from autotune.units import parse_bytes, parse_count, parse_seconds

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ABOUT_THE_DEMO = (
    f"No model was given, so this tunes a small public one, {DEMO_MODEL}. To tune your own, name it "
    "(autotune run MODEL) or your launch file (autotune run --from serve.sh)."
)


class Definition(Record):
    launch: Launch
    source: str = ""
    """The launch file, as an absolute path."""
    source_launch: Launch | None = None
    """What that file held, to tell later edits from the study's changes."""
    service: str | None = None
    variables: dict[str, str] = Field(default_factory=dict)
    """The values of `--var`, without what may be secret."""
    demo: bool = False
    gpu: str | None = None
    objective: AnyObjective
    knobs: dict[str, Knob]
    pins: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()
    lossless: bool = False
    text_only: bool = False
    workload: Workload
    seed: int = 0
    boot_each: bool = False
    sampler: str = "guided"
    after: str = ""
    """The folder of the study that this one comes after."""
    accepted_flags: tuple[str, ...] = ()
    """The flags of the launch that another vLLM has taken, and that are therefore no typing errors."""

    def read_source(self, text: str | None = None) -> Launch:
        """The launch file as it is now, or as it would be with this text."""
        return read_launch(Path(self.source), self.service, text, self.variables, self.launch.withheld)[0]

    def located(self, launch: Launch) -> Launch:
        return _located(launch, self.source)


class Allowance(Record):
    """What a resumed study may change. None takes the default."""

    seconds: float | None = None
    trials: int | None = None
    patience: float | None = None
    ray_address: str | None = None
    wait: float | None = Field(None, exclude=True)
    """The seconds to wait for a busy GPU. They belong to one command, and are not stored."""

    @classmethod
    def of(cls, spec: StudySpec) -> "Allowance":
        durations = {}
        for field, option, text in (("seconds", "budget", spec.budget), ("patience", "patience", spec.patience)):
            with reading(option):
                if text is not None:
                    durations[field] = parse_seconds(text)
                    if not durations[field]:
                        raise ValueError(f"{text!r} is no time at all; give more")
        with reading("wait"):
            if spec.wait and spec.wait.lower() != "false":
                durations["wait"] = math.inf if spec.wait.lower() in ("true", "forever") else parse_seconds(spec.wait)
        return cls(**durations, trials=spec.trials, ray_address=spec.ray_address)

    def updated(self, other: "Allowance") -> "Allowance":
        return self.but(**other.model_dump(exclude_none=True), wait=other.wait)


class Defined(NamedTuple):
    definition: Definition
    secrets: dict[str, str]
    notices: list[str]


def define(spec: StudySpec, earlier: Definition | None = None) -> Defined:
    """The study that the options ask for.

    With `earlier` and no launch other than that study's, it is that study, of which each option given replaces a part.
    """
    if (variables := parse_variables(spec.var)) and not spec.from_file:
        raise InputError("--var fills in the variables of a launch file. Name that with --from FILE.")
    source = os.path.abspath(spec.from_file) if spec.from_file else ""
    if earlier and (spec.model or source not in ("", earlier.source)):
        earlier = None
    if earlier:
        spec, variables = _with_options_of(earlier, spec), earlier.variables | variables
    read, notices = Launch(), list[str]()
    if spec.from_file:
        withheld = earlier.launch.withheld if earlier else ()
        read, notices = read_launch(Path(spec.from_file), spec.service, None, variables, withheld)
    base = read if earlier is None else _with_additions_of(earlier, read) if source else earlier.launch
    launch = _with_options(base, spec, source, notices)
    if any(secret_variable(flag) and isinstance(keys, list) for flag, keys in launch.args.items()):
        notices.append("Exports take one API key, as VLLM_API_KEY. Only --format source keeps all of yours.")
    launch, secrets = withhold_secrets(launch)
    if spec.space and spec.tune:
        raise InputError(f"--space {spec.space} and --tune each say what to search. Give one of them.")
    listed = parse_tune(spec.tune) if spec.tune else read_space(spec.space or "default")
    if earlier and not (spec.tune or spec.space):
        asked = {name: knob for name, knob in earlier.knobs.items() if knob.asked}
        listed = listed | asked if asked != earlier.knobs else asked
    pins = sorted({knob_name(pin) for option in spec.pin for pin in option.split(",")})
    if spec.draft and knobs.SPECULATION in pins:
        raise InputError(
            f"--draft {spec.draft[0]} cannot be tried while {knobs.SPECULATION} is pinned. Drop one of them."
        )
    objective = _objective(spec, earlier.objective if earlier else None)
    for name in set(objective.own_knobs) & {*pins, *listed}:
        raise InputError(f"--objective {objective.name} finds {name} itself. Do not pin or tune it.")
    if knobs.REPLICAS in listed and not objective.compares_layouts:
        raise InputError("--tune replicas compares layouts, which needs --objective capacity or --per-gpu. Add one.")
    workload = _study_workload(spec, launch, knobs.SPECULATION in listed, notices, _reusable_workload(earlier, spec))
    if not launch.model:
        notices.insert(0, _ABOUT_THE_DEMO)
    definition = Definition(
        launch=launch.but(model=launch.model or DEMO_MODEL),
        source=source,
        source_launch=withhold_secrets(read)[0] if spec.from_file else None,
        service=spec.service,
        variables=variables,
        demo=not launch.model,
        gpu=spec.gpu.lower() if spec.gpu else None,
        objective=objective,
        knobs=listed,
        pins=pins,
        drafts=sorted({with_absolute_paths(Launch(model=name), [".", launch.directory]).model for name in spec.draft}),
        lossless=spec.lossless,
        text_only=spec.text_only,
        workload=objective.workload_for(workload, dict(spec), notices),
        seed=spec.seed,
        boot_each=spec.boot_each,
        sampler=spec.sampler,
    )
    definition = definition.but(variables=_stored_variables(definition, secrets))
    if earlier and not source:
        origin = ("source", "source_launch", "service", "variables", "demo")
        definition = definition.but(**{name: getattr(earlier, name) for name in origin})
    return Defined(definition, secrets, notices)


def workload_of(
    spec: StudySpec,
    notices: list[str],
    usual_concurrency: int = DEFAULT_CONCURRENCY,
    whole_file: bool = False,
    earlier: Workload | None = None,
) -> Workload:
    with reading("prompt-tokens"):
        prompt = Span.parse(spec.prompt_tokens) if spec.prompt_tokens else None
    with reading("output-tokens"):
        output = Span.parse(spec.output_tokens) if spec.output_tokens else None
    with reading("turn-tokens"):
        turn = Span.parse(spec.turn_tokens) if spec.turn_tokens else None
    with reading("shared-prefix"):
        shared = parse_count(spec.shared_prefix) if spec.shared_prefix else None
    pace = spec.concurrency, spec.requests, spec.rate
    asked = WorkloadOptions(spec.workload, prompt, output, *pace, spec.turns, turn, shared)
    workload = build_workload(asked, notices, usual_concurrency, whole_file, earlier)
    if workload.converses and spec.capacity == "rate":
        raise InputError("--capacity rate does not go with conversations, where a user is an agent. Leave it out.")
    return workload


def soak_of(spec: StudySpec) -> float | None:
    with reading("soak"):
        return parse_seconds(spec.soak) if spec.soak else None


def slos_of(spec: StudySpec) -> list[Slo]:
    with reading("slo"):
        return [Slo.parse(text) for text in spec.slo]


def _with_options_of(earlier: Definition, spec: StudySpec) -> StudySpec:
    options: dict[str, object] = {"objective": earlier.objective.name, "draft": earlier.drafts}
    options |= earlier.model_dump(include={"service", "gpu", "lossless", "text_only", "seed", "boot_each", "sampler"})
    if "objective" not in spec.model_fields_set or earlier.objective.option == spec.objective:
        options["slo"] = tuple(map(str, earlier.objective.slos))
    options["pin"] = tuple(pin for pin in earlier.pins if pin not in parse_tune(spec.tune))
    return spec.model_copy(update={name: v for name, v in options.items() if name not in spec.model_fields_set})


def _reusable_workload(earlier: Definition | None, spec: StudySpec) -> Workload | None:
    """The earlier study's workload, if it can be used again. Some objectives keep only a part of theirs."""
    if earlier is None:
        return None
    whole = earlier.objective.scores_workload and not earlier.objective.chooses_load
    return earlier.workload if whole or earlier.objective.option == spec.objective else None


def _with_additions_of(earlier: Definition, read: Launch) -> Launch:
    """The launch file as it is now, with the model, flags and variables that the earlier study had on top of it."""
    own, then = earlier.launch, earlier.located(earlier.source_launch or earlier.launch)
    return read.but(
        model=own.model if own.model != then.model else read.model,
        args=read.args | {name: value for name, value in own.args.items() if then.args.get(name) != value},
        env=read.env | {name: value for name, value in own.env.items() if then.env.get(name) != value},
        withheld=(*read.withheld, *(name for name in own.withheld if name not in then.withheld)),
    )


def _stored_variables(definition: Definition, secrets: dict[str, str]) -> dict[str, str]:
    """The values of `--var` that are harmless, or that the stored launch shows anyway."""

    def shows_in_launch(name: str, value: str) -> bool:
        if is_secret(name, value):
            return False
        try:
            others = {other: text for other, text in definition.variables.items() if other != name}
            return withhold_secrets(definition.but(variables=others).read_source())[0] != definition.source_launch
        except InputError:
            return True

    return {
        name: value
        for name, value in definition.variables.items()
        if not any(secret and (secret in value or (len(value) > 3 and value in secret)) for secret in secrets.values())
        and (is_harmless(name, value) or shows_in_launch(name, value))
    }


def _with_options(launch: Launch, spec: StudySpec, source: str, notices: list[str]) -> Launch:
    if spec.vllm and spec.image:
        raise InputError(f"--vllm {spec.vllm} and --image {spec.image} each say where vLLM is. Give one of them.")
    if spec.vllm:
        with reading("vllm"):
            program, *rest = shlex.split(spec.vllm)
        found = shutil.which(os.path.expanduser(program)) if "/" in program else None
        rest = rest[:-1] if rest[-1:] == ["serve"] else rest
        handed_on = launch.container.passed_env if launch.container else ()
        launch = launch.but(command=(os.path.abspath(found) if found else program, *rest), container=None, activate="")
        launch = launch.but(withheld=tuple(name for name in launch.withheld if name not in handed_on))
    model, args = parse_flags([spec.model, *spec.args] if spec.model else spec.args)
    given = {name: value for name, value in spec.env.items() if value is not None}
    typed = expand_config(Launch(model=model, args=args, env=given), Path.cwd(), notices)
    launch, typed = _located(launch, source), with_absolute_paths(typed, [".", launch.directory])
    env = {name: value for name, value in launch.env.items() if name not in spec.env} | typed.env
    launch = with_mounts(launch.but(model=typed.model or launch.model, args=launch.args | typed.args, env=env), typed)
    if spec.image:
        launch = in_container(launch.but(not_carried=tuple(not_held(launch, "docker"))), spec.image)
        launch = launch.but(container=launch.container and launch.container.but(image=spec.image))
    return launch


def _located(launch: Launch, source: str) -> Launch:
    """The launch with absolute paths. They start where the file changes to, or else beside it, or else where we run."""
    return with_absolute_paths(launch, [launch.directory or os.path.dirname(source), "."])


def _objective(spec: StudySpec, earlier: Objective | None) -> Objective:
    with reading("min-context"):
        min_context = parse_count(spec.min_context) if spec.min_context else None
    with reading("headroom"):
        headroom = parse_bytes(spec.headroom) if spec.headroom else None
    kind = objective_class(spec.objective)
    if spec.per_gpu and "per_gpu" not in kind.model_fields:
        raise InputError(f"--per-gpu ranks by throughput, and the objective is {spec.objective}. Leave it out.")
    if spec.capacity and not kind.chooses_load:
        raise InputError(f"--capacity {spec.capacity} goes with --objective capacity. Add that, or leave it out.")
    limits = {"min_context": min_context, "headroom": headroom, "max_kl": spec.max_kl, "soak": soak_of(spec)}
    objective = kind(name=kind.option, slos=slos_of(spec), **limits, **kind.fields_from(dict(spec)))
    if earlier and earlier.option == spec.objective:
        return earlier.but(**{name: getattr(objective, name) for name in objective.model_dump(exclude_defaults=True)})
    return objective


def _study_workload(
    spec: StudySpec, launch: Launch, tunes_speculation: bool, notices: list[str], earlier: Workload | None
) -> Workload:
    seqs = launch.args.get(knobs.SEQS)
    workload = workload_of(
        spec, notices, seqs if type(seqs) is int and seqs > 0 else DEFAULT_CONCURRENCY, earlier=earlier
    )
    if spec.text_only and any(row.has_media for row in workload.rows):
        raise InputError(
            f"--text-only drops the encoder that the images or sound in {spec.workload} need. Leave it out."
        )
    speculates = tunes_speculation or launch.args.keys() & {knobs.SPECULATION, "spec-method"}
    return workload.but(natural=True) if speculates else workload
