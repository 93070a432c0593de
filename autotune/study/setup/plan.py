"""A definition fitted to a machine: the problem to search, checked before anything boots."""

import math

import psutil

from autotune.engine import kernels, knobs, speculation
from autotune.engine.deployment import Deployment
from autotune.engine.questions import Values
from autotune.engine.spelling import can_spell
from autotune.errors import InputError
from autotune.measure.sizing import fit_context
from autotune.measure.workload import MOST_CONCURRENCY, Span
from autotune.search.added_knobs import added_knobs
from autotune.search.cut import cut_space, spelled_out
from autotune.search.headroom import highest_share
from autotune.search.problem import Problem
from autotune.search.space import Knob
from autotune.search.space_file import knob_name
from autotune.study.setup.definition import Definition
from autotune.units import GIB


def make_problem(definition: Definition, deployment: Deployment, notices: list[str]) -> Problem:
    checkpoint, shape, objective = deployment.checkpoint, deployment.shape({}), definition.objective
    if deployment.gpus and shape.gpus > deployment.widest:
        raise InputError(
            f"The launch needs {shape.gpus} GPUs, and the study has {deployment.widest}. "
            f"Name more with --gpu, or lower --{knobs.TENSOR_PARALLEL}."
        )
    longest = max(checkpoint.max_length, shape.length)
    if longest and (objective.min_context or 0) > longest:
        raise InputError(f"--min-context {objective.min_context} is above the model's maximum of {longest}. Lower it.")
    if objective.headroom and not deployment.gpus:
        raise InputError("--headroom is GPU memory to leave free, and this study runs on the CPU. Leave it out.")
    if shape.length and objective.scores_workload:
        raised = 0 if knobs.LENGTH in definition.pins else objective.min_context or 0
        fit_context(definition.workload, max(shape.length, raised), keep_lengths=bool(objective.slos))
    listed = _listed_knobs(definition, deployment)
    space = cut_space(listed, deployment, _traffic(definition, deployment), definition.pins, definition.lossless)
    if any(knob.asked for knob in definition.knobs.values()) and not space.knobs and space.left_out:
        reasons = "; ".join(f"{cut.knob}: {cut.reason}" for cut in space.left_out)
        raise InputError(f"Nothing in the space can be tuned here ({reasons}). Give other knobs or values.")
    keeps_encoder = checkpoint.multimodal and not definition.text_only and not deployment.given(knobs.TEXT_ONLY)
    if keeps_encoder and not any(row.has_media for row in definition.workload.rows):
        notices.append(
            "This checkpoint is multimodal. If you send only text, --text-only can free its encoder's memory."
        )
    if definition.drafts and not objective.scores_workload:
        notices.append(f"--draft is not tried under --objective {objective.option}, since a drafter only takes memory.")
    if any(gpu.unified for gpu in deployment.gpus):
        notices.append(
            f"This GPU shares the host's memory. The search leaves {deployment.gpus[0].kept_for_host / GIB:.0f} GiB "
            "to the host, and stops any server that begins to starve it, your own launch included."
        )
    workload = definition.workload.but(vocabulary=checkpoint.vocabulary or definition.workload.vocabulary)
    overrides = deployment.given("override-generation-config")
    if isinstance(overrides, dict) and (cap := overrides.get("max_new_tokens")) and cap < workload.longest_output:
        notices.append(f"Your launch ends every answer at {cap} tokens, so no request asks for more.")
        lengths = Span(*(min(end, cap) for end in workload.output_tokens))
        workload = workload.but(output_tokens=lengths, rows=tuple(row.capped_at(cap) for row in workload.rows))
    problem = Problem(
        deployment=deployment,
        space=space,
        objective=objective,
        workload=workload.but(natural=workload.natural or knobs.SPECULATION in space.knobs),
        seed=definition.seed,
        boot_each=definition.boot_each,
        sampler=definition.sampler,
    )
    return _with_share_for_headroom(problem) if problem.must_leave_room else problem


def values_to_ask(definition: Definition, deployment: Deployment) -> Values:
    """The values of the space that are worth a question in the dry run."""
    pinned, traffic = set(map(knob_name, definition.pins)), _traffic(definition, deployment)

    def is_open(knob: Knob) -> bool:
        spec = knobs.spec_of(knob.name)
        # Whether kernels matter for this model is for vLLM to say.
        usual = (spec.family and deployment.gpus) or not (
            spec.why_not_by_default(deployment) or spec.why_not_for(traffic)
        )
        return bool(knob.asked or usual) and knob.name not in pinned

    listed = spelled_out(_listed_knobs(definition, deployment), deployment)
    return {name: knob.values for name, knob in listed.items() if is_open(knob)}


def _listed_knobs(definition: Definition, deployment: Deployment) -> dict[str, Knob]:
    """The knobs of the space, with those that the options add."""
    text_only = definition.text_only and deployment.checkpoint.multimodal
    first = {knobs.TEXT_ONLY: Knob(name=knobs.TEXT_ONLY, values=(False, True))} if text_only else {}
    listed = first | definition.knobs | _kernels_by_format(definition, deployment) | _drafters(definition, deployment)
    listed |= _offloading(definition, deployment)
    return listed | added_knobs(definition.objective, definition.knobs, deployment)


def _kernels_by_format(definition: Definition, deployment: Deployment) -> dict[str, Knob]:
    """A knob for each format of linear layers but the first, for which `linear-backend` chooses."""
    linear, pinned = definition.knobs.get(knobs.LINEAR), knobs.LINEAR in map(knob_name, definition.pins)
    if not linear or linear.asked or pinned or not deployment.install.has_key(knobs.LINEAR_PER_FORMAT):
        return {}
    formats = [form for form in deployment.checkpoint.linear_formats if form in kernels.SCHEMES][1:]
    values = (None, *(v for v in linear.values if v != knobs.AUTO and not can_spell(knobs.LINEAR, v, deployment)))
    names = (f"{knobs.LINEAR_PER_FORMAT}.{kernels.SCHEMES[form]}" for form in formats)
    return {name: Knob(name=name, values=values) for name in names}


def _offloading(definition: Definition, deployment: Deployment) -> dict[str, Knob]:
    """Room on the host for all agents' conversations, within a quarter of its memory."""
    workload, knob = definition.workload, definition.knobs.get(knobs.OFFLOADING)
    if not (workload.converses and knob) or knob.asked:
        return {}
    needed = deployment.checkpoint.cache.token_bytes * workload.in_flight * 2 * workload.mean_prompt
    gib = max(min(math.ceil(needed / GIB), psutil.virtual_memory().total // GIB // 4), 1)
    return {knob.name: knob.but(values=(None, gib))}


def _drafters(definition: Definition, deployment: Deployment) -> dict[str, Knob]:
    """The default space gets all that the launch, the checkpoint and the install offer. Any space gets `--draft`."""
    configs, own = [{"model": name} for name in definition.drafts], deployment.drafting({})
    if listed := definition.knobs.get(knobs.SPECULATION):
        added = [config | {speculation.DEPTH: depth} for config in configs for depth in (1, 3)]
        return {knobs.SPECULATION: listed.but(values=(*listed.values, *added))}
    built_in = any(not knob.asked for knob in definition.knobs.values())
    if own and not definition.objective.scores_workload:
        # A drafter's weights and cache come out of the context, so the only question is whether to keep it.
        may_drop = built_in and speculation.has_weights(own)
        return {knobs.SPECULATION: Knob(name=knobs.SPECULATION, values=(None,))} if may_drop else {}
    if built_in:
        # Its own may be tuned in ways that the plain ones are not, and synthetic acceptance has no fair rival.
        offered = [{"method": "mtp"}] * deployment.checkpoint.mtp + [speculation.NGRAM]
        offered += [speculation.SUFFIX] * bool(
            deployment.install.suffix_decoding or (deployment.gpus and deployment.install.is_from(35))
        )
        others = [c for c in offered if c["method"] not in str(own.get("method")) and not speculation.is_synthetic(own)]
        configs += [own] * bool(own) + others
    if built_in and definition.workload.converses and deployment.install.is_from(35):
        # Agents sample, and drafts that are sampled too are then accepted more often.
        plain = [c for c in configs if speculation.has_weights(c) and speculation.SAMPLED.keys().isdisjoint(c)]
        configs += [config | speculation.SAMPLED for config in plain if not speculation.is_synthetic(config)]
    if not configs:
        return {}
    depths = (value for config in configs for value in speculation.at_each_depth(config))
    return {knobs.SPECULATION: Knob(name=knobs.SPECULATION, values=(None, *depths))}


def _traffic(definition: Definition, deployment: Deployment) -> knobs.Traffic:
    workload, objective = definition.workload, definition.objective
    if not objective.scores_workload:
        return knobs.Traffic(has_drafter=bool(deployment.drafting({})))
    return knobs.Traffic(
        in_flight=MOST_CONCURRENCY if objective.chooses_load else workload.in_flight,
        longest_prompt=max((row.length for row in workload.rows), default=workload.prompt_tokens.high),
        shows_reuse=workload.may_reuse,
        has_latency_limits=bool(objective.slos),
        has_drafter=bool(definition.drafts or deployment.drafting({})),
    )


def _with_share_for_headroom(problem: Problem) -> Problem:
    """The usual memory shares may all be too high to leave it."""
    knob, highest = problem.space.knobs.get(knobs.SHARE), math.floor(highest_share(problem) * 100) / 100
    if highest < 0.05:
        headroom = (problem.objective.headroom or 0) / GIB
        raise InputError(
            f"Nothing of the GPU is left beside a --headroom of {headroom:.1f}GiB. Lower it, or free memory."
        )
    if knob is None or knob.asked:
        return problem
    shares = {*(share for share in knob.values if share and share < highest), highest, round(highest - 0.02, 2)}
    listed = problem.space.knobs | {knobs.SHARE: knob.but(values=tuple(sorted(shares)))}
    return problem.but(space=problem.space.but(knobs=listed))


def narrowest_trial(problem: Problem) -> int:
    names = (knobs.TENSOR_PARALLEL, knobs.PIPELINE_PARALLEL)
    return problem.gpus({name: min(degree or 1 for degree in problem.choices(name, {})) for name in names})
