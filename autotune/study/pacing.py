"""How the budget is shared between searching and confirming."""

from autotune.search.history import Trial
from autotune.search.search import Candidate
from autotune.study.ledger import Ledger

REPEATS, REPEAT_SECONDS = 4, 20
"""A confirming boot measures so often, or for so long, and twice at least."""
_CONFIRMING_SHARE = 0.35
_PAIRS_WANTED = 3


def proof_seconds(ledger: Ledger, trial: Trial, first: bool = True) -> float:
    """For one confirming boot of the trial. The first is also stressed."""
    load = trial.measurements[0]
    # The rest stands for the warm-up, the output checks and the stop.
    measuring = max(2 * load.seconds, min(REPEATS * load.seconds, REPEAT_SECONDS + load.seconds)) + 1.5 * min(
        load.seconds, 5
    )
    booting = ledger.search.costs.boot(trial.settings, plain=True)
    return booting + measuring + first * _stress_seconds(ledger, trial)


def search_time(ledger: Ledger) -> float:
    """What is left once the confirmation of the present leader is provided for."""
    reference = ledger.history.reference
    if reference is None:
        return ledger.remaining()
    leader = ledger.search.beliefs.ranked[0]
    pair = proof_seconds(ledger, reference) + proof_seconds(ledger, leader)
    pairs = 1 if ledger.problem.objective.name == "context" else int(_CONFIRMING_SHARE * ledger.budget / pair)
    return ledger.remaining() - pair * min(max(pairs, 1), _PAIRS_WANTED)


def time_to_screen(ledger: Ledger, candidate: Candidate) -> bool:
    """Measuring takes seconds. But if it wins, its plain boot may compile where the leader's would not."""
    costs, leader = ledger.search.costs, ledger.search.beliefs.ranked[0]
    compiling = max(costs.boot(candidate.settings) - costs.boot(leader.settings), 0)
    return search_time(ledger) >= 3 * candidate.seconds + compiling


def worth_trying(ledger: Ledger, candidate: Candidate) -> bool:
    """A longer budget looks for smaller gains. A number of trials is taken as a wish to run that many."""
    if ledger.state.progress.allowance.trials:
        return True
    return candidate.gain >= min(max(0.1 * candidate.seconds / ledger.budget, 1e-4), 0.01)


def _stress_seconds(ledger: Ledger, trial: Trial) -> float:
    load, context = trial.measurements[0], trial.context or 0
    workload, deployment = ledger.state.workload, ledger.problem.deployment
    one_prompt = workload.prompt_tokens.mean / max(load.ttft_ms.p50 / 1000, 1e-3)
    reading_rate = max(load.prompt_tokens / load.seconds, one_prompt)
    # A GPU decodes a crowd about as fast as a few requests. A CPU pays for each token, twice as much as in a prompt.
    crowd = workload.crowd(deployment.shape(trial.settings).seqs, context or workload.longest)
    crowding = 0 if deployment.gpus else 2 * crowd.requests * crowd.longest / reading_rate
    if trial.proof:
        return trial.proof.seconds + max(crowding, load.seconds)
    # Attention makes a long prompt slower by the token.
    return context / reading_rate * (1 + context / 32_768) + max(crowding, min(load.seconds, 5))
