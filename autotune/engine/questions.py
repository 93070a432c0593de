"""The questions that a dry run puts to vLLM before any boot, and what is concluded from the replies."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.dry_run import DryRun, key_of
from autotune.engine.dry_runner import Question, Reply
from autotune.engine.kernels import KERNEL_KNOBS
from autotune.engine.knobs import ATTENTION, AUTO, KV_DTYPE, SEQS, TOKENS, Settings
from autotune.engine.slice_launch import slice_launch
from autotune.engine.spelling import can_spell, launch_with
from autotune.hardware.checkpoint import Checkpoint, describe_checkpoint, with_layers
from autotune.hardware.model_slice import slices_of

Ask = Callable[[Sequence[Question]], list[Reply]]
Values = Mapping[str, Sequence[Any]]

_MOST_VALUES = 24
"""A longer list is left to the boots, but for its first and last values."""
_WHOLE_MODEL: Settings = {knobs.TENSOR_PARALLEL: None, knobs.PIPELINE_PARALLEL: None}
_DEFAULTS: Settings = dict.fromkeys((SEQS, TOKENS, knobs.LENGTH, *knobs.LOWER_LIMITS))
_GRAPHS: Settings = dict.fromkeys((knobs.EAGER, knobs.GRAPH_SIZE, knobs.GRAPH_MODE, knobs.COMPILE_MODE))
_NOT_ASKED = (knobs.SHARE, knobs.REPLICAS, knobs.DATA_PARALLEL)


class UnansweredError(Exception):
    """vLLM could not be asked about this model at all. The message says why."""


def questioned(deployment: Deployment, values: Values, ask: Ask) -> Deployment:
    """The deployment as vLLM sees it, with what it makes of each of these values of the knobs."""
    return _Questioning(deployment, ask).run(values)


class _Questioning:
    def __init__(self, deployment: Deployment, ask: Ask) -> None:
        self._deployment, self._ask = deployment, ask
        # Changes are made to the most lenient launch of the space, so that nothing else gets them refused.
        self._base: Settings = {name: AUTO for name in KERNEL_KNOBS if deployment.given(name)}

    def run(self, values: Values) -> Deployment:
        self._base |= {knobs.TEXT_ONLY: True} if True in values.get(knobs.TEXT_ONLY, ()) else {}
        (model,) = self._ask([self._question(_DEFAULTS | _WHOLE_MODEL, builds=True, describes=True)])
        if not model.seqs:
            raise UnansweredError(in_short(model.refusal or model.error))
        checkpoint = _described(self._deployment.checkpoint, model, self._deployment)
        self._deployment = self._deployment.but(
            checkpoint=checkpoint, default_seqs=model.seqs, default_tokens=model.tokens
        )
        found = self._of_changes(values, can_build=bool(model.kernels)).but(**self._of_graphs())
        self._deployment = self._deployment.but(dry_run=found)
        return self._deployment.but(checkpoint=self._with_slice(checkpoint, model))

    def _question(self, change: Settings, **what: bool) -> Question:
        return Question(launch=launch_with(self._deployment, self._base | change), **what)

    def _of_changes(self, values: Values, can_build: bool) -> DryRun:
        changes = list(self._changes(values))
        builds = [can_build and _chooses_kernels(change) for change in changes]
        questions = [self._question(self._with_room(c), builds=b) for c, b in zip(changes, builds, strict=True)]
        own, *replies = self._ask([self._question({}), *questions])
        if not own.seqs:
            return DryRun()  # The launch is refused as it is, so no refusal can be laid to a change.
        refusals, kernels, shares = {}, {}, dict[str, set[bool]]()
        for change, reply in zip(changes, replies, strict=True):
            name = next(iter(change))
            if reply.refusal:
                refusals[key_of(change)] = in_short(reply.refusal)
            elif chosen := reply.kernels.get(KERNEL_KNOBS.get(name, "linear" * name.startswith("kernel-config"))):
                kernels[key_of(change)] = chosen
            if reply.compilation and (name != SEQS or self._with_room(change) == change):
                shares.setdefault(name, set()).add(reply.compilation == own.compilation)
        same = tuple(name for name, seen in shares.items() if seen == {True} and name not in KERNEL_KNOBS)
        return DryRun(refusals=refusals, kernels=kernels, same_compilation=same, caches_prefixes=own.caches_prefixes)

    def _changes(self, values: Values) -> Iterator[Settings]:
        """Each value alone, but each attention backend with each type of cache."""
        deployment = self._deployment

        def possible(name: str, *more: Any) -> list[Any]:
            spec, listed = knobs.spec_of(name), list(values.get(name, ()))
            listed = [*more, *(listed if len(listed) <= _MOST_VALUES else (listed[0], listed[-1]))]
            if spec.why_not(deployment):
                return []
            return [
                v for v in listed if not (v and (can_spell(name, v, deployment) or spec.why_not_value(v, deployment)))
            ]

        def own(name: str) -> Any:
            return deployment.value({}, name)

        for cache in dict.fromkeys(possible(KV_DTYPE, own(KV_DTYPE))):
            for backend in dict.fromkeys(possible(ATTENTION, AUTO, own(ATTENTION))):
                yield {ATTENTION: backend or AUTO, KV_DTYPE: cache or AUTO}
        for name in dict.fromkeys([*values, knobs.ASYNC]):
            if name not in (ATTENTION, KV_DTYPE, *_NOT_ASKED):
                more = [AUTO] * (name in KERNEL_KNOBS) + [False] * (name == knobs.ASYNC)
                yield from ({name: value} for value in possible(name, *more))

    def _with_room(self, change: Settings) -> Settings:
        """The change, with what must move along with it. A refusal is then the value's own."""
        shape = self._deployment.shape(change)
        if shape.seqs > shape.tokens:
            return {SEQS: shape.tokens, TOKENS: shape.seqs} | change
        return _WHOLE_MODEL | change if change.keys() & _WHOLE_MODEL else change

    def _of_graphs(self) -> dict[str, Any]:
        roomy = _GRAPHS | dict.fromkeys(knobs.LOWER_LIMITS) | {SEQS: 1024, TOKENS: 16384}
        changes = roomy, roomy | {SEQS: 1}, roomy | {knobs.COMPILE_MODE: 0}
        many, one, uncompiled = self._ask([self._question(change) for change in changes])
        if not (many.graph_size and one.graph_size and uncompiled.graph_mode):
            return {}
        return {
            "compiles": many.compiled,
            "graph_size": many.graph_size,
            "graphs_follow_seqs": one.graph_size < many.graph_size,
            "uncompiled_graphs": uncompiled.graph_mode,
        }

    def _with_slice(self, checkpoint: Checkpoint, model: Reply) -> Checkpoint:
        """The checkpoint with the first slice that vLLM builds as deep as asked, and with no kernel of its own."""
        if not (self._deployment.gpus and model.config):
            return checkpoint
        options = [checkpoint.but(slice=each) for each in slices_of(model.config, model.text_path, model.layers)]
        if not (options and model.layers):
            return next(iter(options), checkpoint.but(slice=None))
        for option in options:
            launch = slice_launch(self._deployment.but(checkpoint=option), self._base | _WHOLE_MODEL, 4, 0, 2**30)
            (reply,) = self._ask([Question(launch=launch, builds=True, describes=True)])
            alike = all({*kernels} <= {*model.kernels.get(family, ())} for family, kernels in reply.kernels.items())
            if option.slice and alike and len(reply.layers) == option.slice.layers:
                return option
        return checkpoint.but(slice=None)


def _chooses_kernels(change: Settings) -> bool:
    return any(knobs.spec_of(name).family or name == knobs.TENSOR_PARALLEL for name in change)


def _described(read: Checkpoint, model: Reply, deployment: Deployment) -> Checkpoint:
    """The checkpoint as vLLM describes it, in place of what was read from its files."""
    if not model.config:
        return read.but(max_length=model.length)
    text = model.config
    for key in model.text_path:
        text = text[key]
    quantization = model.config.get("quantization_config") or text.get("quantization_config")
    described = describe_checkpoint(model.config | {"text_config": text}, read.weight_bytes)
    kept = {"pooling", "digest", "weights", "commit"}
    if not quantization:  # It may be stated in a file of its own.
        kept |= {"format", "linear_formats", "expert_format", "quantized_kv"} if read.layers else set()
    described = described.but(**{name: getattr(read, name) for name in kept})
    described = described.but(max_length=model.length, multimodal=model.multimodal or read.multimodal, mla=model.mla)
    if not model.layers:
        return described
    number_bytes = deployment.but(checkpoint=described).cache_number_bytes(deployment.shape({}).kv_dtype)
    return with_layers(described, model.layers, number_bytes).but(
        quantized=tuple(model.quantized), built_bytes=model.weight_bytes
    )


def in_short(error: str) -> str:
    """The gist of an error of vLLM's, on one line."""
    text = " ".join(error.split())
    text = re.sub(r"^\w+: (?:\d+ validation errors? for \w+ (?:Value error|Assertion failed), )?| \[type=.*", "", text)
    text = (
        re.sub(r" with AttentionSelectorConfig\(.*?\)(?=\. )| Expected one of.*|^Failed to find.*?Reasons?: ", "", text)
        or "a check of its own fails"
    )
    return text if len(text) <= 240 else f"{text[:239]}…"
