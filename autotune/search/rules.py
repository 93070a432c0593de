"""What cannot work: rules known beforehand, and those that each failure adds."""

import math
from collections.abc import Callable

from autotune import priors
from autotune.engine import knobs
from autotune.engine.causes import OUT_OF_MEMORY, Cause, Failure
from autotune.engine.facts import Facts
from autotune.engine.knobs import Settings
from autotune.engine.shape import Shape
from autotune.search.cut import is_lossy
from autotune.search.earlier import Earlier
from autotune.search.headroom import highest_safe_share
from autotune.search.history import History, Trial, settings_key
from autotune.search.models.host_limit import is_host_bound, profiles
from autotune.search.models.memory import MemoryModel, block_size
from autotune.search.problem import Problem
from autotune.search.space import value_text
from autotune.search.survey import findings

Rule = Callable[[Settings, Shape], bool]

# A prediction must miss by more than the model's own error before it stops a boot.
_MEMORY_MARGIN = 1.02


class Rules:
    """The rules of a study. With `of_soaks`, only those of late failures, for which just a soak shows what works."""

    def __init__(self, problem: Problem, history: History, memory: MemoryModel, of_soaks: bool = False) -> None:
        self._problem, self._deployment, self._memory = problem, problem.deployment, memory
        self._floor = problem.objective.context_floor(history.reference)
        self._highest_share = highest_safe_share(problem, history)
        self._host_may_limit = any(
            is_host_bound(profile) and problem.deployment.shape(history.trials[profile.trial].settings).decode_graphs
            for profile in profiles(history)
        )
        late = [trial for trial in history.judged() if history.failed_late(trial)]
        self._late = Rules(problem, history, memory, of_soaks=True) if late and not of_soaks else None
        served = history.survivors() if of_soaks else history.trials
        self._working = [trial.settings for trial in served if not trial.failure]
        self._needs_async = not any(trial.settings.get(knobs.ASYNC) is False for trial in late)
        self._working_shapes = {self._deployment.shape(settings) for settings in self._working[-200:]}
        self._proven = {(name, value_text(value)) for settings in self._working for name, value in settings.items()}
        self._ran_on_slice: set[tuple[str, str]] = set()
        self._learned: dict[str, Rule] = {}
        self._taught_by: dict[str, str] = {}
        self._innocence: dict[tuple[str, str], float] = {}
        """For each value that failed beside other new ones, the chance that it was not the cause."""
        for trial in late if of_soaks else (trial for trial in history.judged() if trial not in late):
            if trial.failure and trial.boot is not None:
                self._suspect(trial, trial.failure)
                self._learn(trial.settings, trial.failure, history.facts(trial))
            elif trial.violations.get("headroom", 0) > 0:
                self._learn(trial.settings, Failure(cause=Cause.RUNTIME_OOM), Facts())
            else:
                continue
            self._taught_by = dict.fromkeys(self._learned, f"trial {trial.number}") | self._taught_by
        if of_soaks:
            return
        if self._late:
            self._learned, self._taught_by = (
                self._late._learned | self._learned,
                self._late._taught_by | self._taught_by,
            )
        for boot in history.boots.values():
            lowered = boot.confirms is None and boot.retry and boot.retry.booted != boot.proposal.booted
            if not (boot.failure and lowered) or boot.served or boot.number in history.excused:
                continue
            # The graphs for screening a drafter's depths may be what failed, and no trial has them.
            if self._deployment.drafting(boot.proposal.booted) == self._deployment.drafting(boot.proposal.settings):
                self._learned[f"boot {boot.number}"] = self._rule_for_limits(
                    boot.proposal.booted, boot.failure, boot.facts
                )
        for key, found in findings(history, self._deployment.checkpoint).items():
            self._ran_on_slice.update((name, value_text(v)) for name, v in found.kernel.items() if found.gpu_time)
            if found.refused:
                self._learned[key], self._taught_by[key] = self._rule_for_values(found.kernel), "its slice"
        self._doubted: list[Rule] = []
        """Rules for settings that may serve, but are unlikely to."""
        if not any(map(self._lacks_blocks, self._working_shapes)):
            self._doubted.append(lambda _, shape: self._lacks_blocks(shape))
        own = self._deployment.shape({}).share
        ran_out = any(not t.settings and t.failure and t.failure.cause in OUT_OF_MEMORY for t in history.trials)
        if ran_out and self._only_lower_served(own):
            self._doubted.append(lambda _, shape: shape.share >= own)
        if any(trial.failure for trial in problem.earlier.trials):
            self._take_over(Rules(problem.but(earlier=Earlier()), problem.earlier.history, memory))

    def _lacks_blocks(self, shape: Shape) -> bool:
        return shape.decode_graphs > 0 and shape.seqs > self._memory.blocks(shape)

    def _take_over(self, earlier: "Rules") -> None:
        """Adopt an earlier study's rules, but for those in spite of which a trial has served."""
        served = [(settings, self._deployment.shape(settings)) for settings in self._working[-200:]]
        rules = [rule for rule in earlier._learned.values() if not any(rule(*trial) for trial in served)]
        if self._problem.earlier.failures_hold:
            self._learned["a trial of the earlier study"] = lambda *trial: any(rule(*trial) for rule in rules)
        else:
            self._doubted += rules

    def would_fail_late(self, settings: Settings) -> bool:
        """Whether settings that have served are like a launch that failed its soak or its measure of quality."""
        if self._late is None or settings in self._late._working:
            return False
        return any(rule(settings, self._deployment.shape(settings)) for rule in self._late._learned.values())

    def allow(self, settings: Settings, shape: Shape) -> bool:
        return not self.why_not(settings, shape)

    def why_not(self, settings: Settings, shape: Shape) -> str:
        if not self.is_valid(settings, shape):
            return "does not go together with the other settings on this machine"
        if self._problem.space.lossless and is_lossy(settings, self._problem.space.knobs, self._deployment):
            return "is lossy, and the answers cannot be measured"
        if not self._host_may_limit and not self._problem.only_for_host.isdisjoint(settings):
            return "helps only where the GPU waits for the host, which it was not seen to do"
        if not self.fits(shape):
            return "leaves too little memory for the context"
        broken = next((key for key, rule in self._learned.items() if rule(settings, shape)), None)
        return f"would fail as {self._taught_by.get(broken, broken)} did" if broken else ""

    def is_valid(self, settings: Settings, shape: Shape) -> bool:
        deployment = self._deployment
        # Before vLLM 0.29, a hybrid model that caches prefixes cannot read less than a block of a prompt in a step.
        aligned = deployment.value(settings, knobs.PREFIX_CACHING) and not deployment.install.is_from(29)
        block = block_size(self._memory.block_sizes, shape) if aligned else 0
        if shape.tokens < max(shape.seqs, block) or shape.seqs < self._problem.objective.streams:
            return False
        if shape.seqs < shape.lower_limits[0] or shape.tokens < shape.lower_limits[1]:
            return False
        if deployment.value(settings, "enable-chunked-prefill") is False and shape.tokens < shape.length:
            return False
        if not deployment.gpus:
            return True
        must_leave_room = self._problem.must_leave_room and knobs.SHARE in self._problem.space.knobs
        if (knobs.SHARE in settings or must_leave_room) and shape.share > self._highest_share:
            return False
        if knobs.EXPERT_PARALLEL in settings and shape.gpus // shape.model_shards * shape.tensor_parallel == 1:
            return False
        return shape.all_gpus <= deployment.widest and not deployment.refusal(knobs.ATTENTION, settings)

    def fits(self, shape: Shape) -> bool:
        """Whether the context may fit the memory. It is False only when that is sure."""
        if 0 < shape.length < self._floor:
            return False
        capacity = self._memory.capacity_at_best(shape) if self._memory.trusted else None
        most = self._memory.upper_bound(shape) if capacity is None else capacity * _MEMORY_MARGIN
        return most >= max(shape.length, self._floor, 1)

    def chance(self, settings: Settings, shape: Shape) -> float:
        """The chance of booting and answering well: each value that has never served is a risk."""
        new = self._unproven(settings)
        risky = (value for value in new if knobs.spec_of(value[0]).may_fail)
        serves = math.prod(
            priors.SURVEYED_VALUE_SERVES if value in self._ran_on_slice else priors.NEW_VALUE_SERVES for value in risky
        )
        innocent = math.prod(self._innocence.get(value, 1) for value in new)
        cured = priors.MEMORY_FAILURE_CURED if any(rule(settings, shape) for rule in self._doubted) else 1
        return serves * innocent * cured * self._memory.chance_to_hold(shape, max(shape.length, self._floor))

    def _unproven(self, settings: Settings) -> set[tuple[str, str]]:
        return {(name, value_text(value)) for name, value in settings.items()} - self._proven

    def _suspect(self, trial: Trial, failure: Failure) -> None:
        """Make each new value of a failed launch less likely to serve. Its rule bars them only together."""
        if failure.suspects or failure.cause is Cause.KV_CACHE_TOO_SMALL:
            return
        new, oom = self._unproven(trial.settings), failure.cause in OUT_OF_MEMORY
        if self.blames_share(trial):
            new.add((knobs.SHARE, value_text(self._deployment.shape(trial.settings).share)))
        suspects = [(n, v) for n, v in new if knobs.spec_of(n).may_fail or (n == knobs.SHARE and oom)]
        for value in suspects:
            self._innocence[value] = self._innocence.get(value, 1) * (1 - 1 / len(suspects))

    def blames_share(self, trial: Trial) -> bool:
        """Whether a trial ran out of memory at a share that has never served, which clears its other values."""
        return bool(trial.failure and trial.failure.cause in OUT_OF_MEMORY) and self._share_is_too_high(trial.settings)

    def _share_is_too_high(self, failed: Settings) -> bool:
        """Whether only lower shares have served. The baseline does not count, since its repair changes more."""
        return bool(failed) and self._only_lower_served(self._deployment.shape(failed).share)

    def _only_lower_served(self, share: float) -> bool:
        return all(shape.share < share for shape in self._working_shapes)

    def _learn(self, settings: Settings, failure: Failure, facts: Facts) -> None:
        about_limits = failure.cause is Cause.INVALID_CONFIG and {knobs.SEQS, knobs.TOKENS} & set(failure.suspects)
        if failure.cause in (*OUT_OF_MEMORY, Cause.KV_CACHE_TOO_SMALL) or about_limits:
            rule = self._rule_for_limits(settings, failure, facts)
            # If sizes that have served would fall under it, the memory went to something else, such as a kernel.
            # A least step that vLLM names holds all the same, since screening goes below it unrefused.
            others = self._deployment.shape(settings).others
            served = (rule(settings, shape._replace(others=others)) for shape in self._working_shapes)
            if facts.min_max_num_batched_tokens or not any(served):
                self._learned[settings_key(settings)] = rule
                return
        failed = self._deployment.shape(settings)
        if failure.cause is Cause.WEIGHTS_OOM:
            fewest = min((shape.model_shards for shape in self._working_shapes), default=math.inf)
            self._learned["weights"] = lambda _, shape: shape.model_shards <= failed.model_shards < fewest
        elif failure.cause is Cause.GPU_BUSY and (most := facts.max_gpu_memory_utilization):
            self._learned["busy"] = lambda _, shape: shape.share > most
        if blamed := self._blame(settings, failure):
            # Many late deaths need asynchronous scheduling too, so the same values may still run without it.
            if failure.traffic and failure.cause not in OUT_OF_MEMORY and self._needs_async:
                blamed |= {knobs.ASYNC: self._deployment.value(settings, knobs.ASYNC)}
            self._learned[settings_key(blamed)] = self._rule_for_values(blamed)

    def _rule_for_values(self, blamed: Settings) -> Rule:
        return lambda other, _: all(self._deployment.value(other, k) == v for k, v in blamed.items())

    def _blame(self, settings: Settings, failure: Failure) -> Settings:
        """The values that together are ruled out: those that set this launch apart from the nearest that works."""
        value = self._deployment.value

        def differences(other: Settings) -> Settings:
            return {k: value(settings, k) for k in settings.keys() | other if value(settings, k) != value(other, k)}

        changed = min(map(differences, self._working[-200:]), key=len, default=settings)
        untried = {k: v for k, v in changed.items() if k in settings and (k, value_text(v)) not in self._proven}
        named = {name: value(settings, name) for name in failure.suspects}
        if named and not any(all(value(other, k) == v for k, v in named.items()) for other in self._working):
            return named
        return {k: v for k, v in untried.items() if not knobs.spec_of(k).is_size} or changed

    def _rule_for_limits(self, settings: Settings, failure: Failure, facts: Facts) -> Rule:
        """A rule against sizes like the failed ones. It holds only beside any value that has never served."""
        failed = self._deployment.shape(settings)
        unproven = failed.others.difference(*(shape.others for shape in self._working_shapes))
        rule = self._rule_for_sizes(failed, settings, failure, facts)
        if failure.cause is Cause.INVALID_CONFIG:
            return rule
        return lambda other, shape: unproven <= shape.others and rule(other, shape)

    def _rule_for_sizes(self, failed: Shape, settings: Settings, failure: Failure, facts: Facts) -> Rule:
        if least := facts.min_max_num_batched_tokens:
            return lambda _, shape: shape.tokens < least and (shape.kv_dtype == failed.kv_dtype or not facts.block_size)
        if knobs.SEQS in failure.suspects:
            # The limit is the cache's number of blocks, so it moves with the room that a setting leaves.
            most, blocks = facts.max_num_seqs_limit or failed.seqs - 1, self._memory.blocks
            is_known = 0 < blocks(failed) < math.inf
            return lambda _, shape: (
                shape.decode_graphs > 0 and shape.seqs > most * (blocks(shape) / blocks(failed) if is_known else 1)
            )
        if failure.cause is Cause.KV_CACHE_TOO_SMALL:
            return lambda _, shape: (
                shape.kv_dtype == failed.kv_dtype
                and shape.length >= failed.length
                and shape.share <= failed.share
                and shape.kv_bytes <= failed.kv_bytes
                and _as_hungry(shape, failed)
            )
        if failure.cause in OUT_OF_MEMORY:
            # Whatever smaller limits free goes to the cache, so a share too high for one setting is suspect for all.
            raised = self._share_is_too_high(settings)
            return lambda _, shape: (
                shape.share >= failed.share
                and shape.kv_bytes >= failed.kv_bytes
                and (raised or _as_hungry(shape, failed))
            )
        return lambda _, shape: shape == failed


def _as_hungry(shape: Shape, failed: Shape) -> bool:
    return (
        shape.model_shards <= failed.model_shards
        and shape.tokens >= failed.tokens
        and shape.seqs >= failed.seqs
        and shape.decode_graphs >= failed.decode_graphs
        and shape.prefill_graphs >= failed.prefill_graphs
        and shape.draft_depth >= failed.draft_depth
    )
