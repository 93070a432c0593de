"""How long a boot will take, from the boots so far."""

from statistics import median

from autotune.engine.deployment import Settings
from autotune.engine.kernels import KERNEL_KNOBS
from autotune.search.history import History
from autotune.search.problem import Problem

# Guesses, as shares of a boot that compiles nothing, for what no boot has shown yet.
_COMPILE_GUESS, _FIRST_JIT_GUESS = 2.0, 3.0
_IMPORT_SECONDS = 40
_CACHED_SHARE = 0.2
"""Loading a cached compilation takes about this share of the time to make it."""
_SHARE_AFTER_IMPORTS = 0.5
"""Of the first boot, which imports vLLM for all that are forked after it."""
_RECENT = 100


class Costs:
    def __init__(self, problem: Problem, history: History) -> None:
        self._deployment = deployment = problem.deployment
        served = [boot for boot in history.boots.values() if boot.served][-_RECENT:]
        self.compiled = {deployment.compile_key(boot.proposal.booted) for boot in served}
        self._built = {kernel for boot in served for kernel in self._jit_kernels(boot.proposal.booted)}
        # The quickest boot is the one that paid for nothing that is paid only once.
        bare = [boot.boot_seconds - (boot.facts.compile_seconds or 0) for boot in served]
        self._bare = max(min(bare, default=60), 0.1)
        compiles = [boot.facts.compile_seconds for boot in served if not boot.facts.compile_cache_hit]
        # The user's own launch has usually been compiled before the study.
        implied = [boot.facts.compile_seconds / _CACHED_SHARE for boot in served if boot.facts.compile_seconds]
        self._compile = median([*filter(None, compiles)] or implied or [min(self._bare * _COMPILE_GUESS, 100)])
        plain = [seconds for boot, seconds in zip(served, bare, strict=True) if not boot.proposal.import_ahead]
        self._plain = min(plain, default=min(self._bare + _IMPORT_SECONDS, bare[0] if bare else 60))
        if [boot.number for boot in served] == [0] and served[0].proposal.import_ahead:
            self._bare *= _SHARE_AFTER_IMPORTS
        loads = [m.seconds for trial in history.trials[-_RECENT:] for m in trial.measurements]
        self.load = median(loads or [5.0])

    def boot(self, settings: Settings, plain: bool = False) -> float:
        key = self._deployment.compile_key(settings)
        compiling = self._compile * (_CACHED_SHARE if key in self.compiled else 1) if key else 0
        jit = len(self._jit_kernels(settings) - self._built) * min(self._bare * _FIRST_JIT_GUESS, 240)
        return (self._plain if plain else self._bare) + compiling + jit

    def trial(self, settings: Settings) -> float:
        """With a warm-up and repeats, of which a long load gets none."""
        return self.boot(settings) + self.load + 3 * min(self.load, 4)

    def _jit_kernels(self, settings: Settings) -> set[tuple[str, str]]:
        """FlashInfer builds its kernels on first use."""
        values = {name: str(self._deployment.value(settings, name)).lower() for name in KERNEL_KNOBS}
        return {(name, value) for name, value in values.items() if "flashinfer" in value}
