"""Whether a plan means to vLLM what it means to the tuner. As a program, it checks every checkpoint on every card."""

import random
import sys

from autotune.engine import knobs
from autotune.engine.dry_runner import Question
from autotune.engine.kernels import KERNEL_KNOBS
from autotune.engine.questions import UnansweredError
from autotune.engine.spelling import can_spell, launch_with
from autotune.search.history import History
from autotune.search.models.costs import Pace
from autotune.search.search import Search
from tests.contract.cuda_build import CARDS, CHECKPOINTS, Card


def disagreements(card, problem, mixtures=8):
    return [*_of_launches(card, problem, mixtures), *_of_cuts(card, problem)]


def _of_launches(card, problem, mixtures):
    """Each listed value, and random mixtures of them, that vLLM's config refuses or resolves otherwise."""
    search, deployment = Search(problem, History()).update(problem.workload, Pace()), problem.deployment
    draw, space = random.Random(0), problem.space.knobs
    offered = [search.one_change({}, name, value) for name, knob in space.items() for value in knob.values]
    mixed = (problem.tidy({name: draw.choice(knob.values) for name, knob in space.items()}) for _ in range(2000))
    listed = [settings for settings in offered if search.rules.is_valid(settings, deployment.shape(settings))]
    listed += [settings for settings in mixed if search.rules.is_valid(settings, deployment.shape(settings))][:mixtures]
    replies = card.ask([Question(launch=launch_with(deployment, settings)) for settings in listed])
    for settings, reply in zip(listed, replies, strict=True):
        shape = deployment.shape(settings)
        ours = shape.seqs, shape.tokens, shape.compiled, bool(shape.decode_graphs)
        if not reply.seqs:
            yield f"{settings} is listed, and vLLM says: {reply.refusal or reply.error}"
        elif ours != (theirs := (reply.seqs, reply.tokens, reply.compiled, reply.graph_mode != "NONE")):
            yield f"{settings} is taken for {ours}, and is {theirs}"
        # vLLM rounds a size down to its grid.
        elif shape.prefill_graphs >= 32 and not 0.75 <= reply.graph_size / shape.prefill_graphs <= 1.1:
            yield f"{settings} is taken to have graphs to {shape.prefill_graphs}, and has them to {reply.graph_size}"


def _of_cuts(card, problem):
    """Each kernel that is left out, although vLLM builds the model with it."""
    deployment = problem.deployment
    cut = [{c.knob: value} for c in problem.space.left_out if c.knob in KERNEL_KNOBS for value in c.values]
    cut = [change for change in cut if not can_spell(*next(iter(change.items())), deployment)]
    own, *replies = card.ask([Question(launch=launch_with(deployment, change), builds=True) for change in [{}, *cut]])
    for change, reply in zip(cut, replies, strict=True):
        if reply.kernels and reply.kernels != own.kernels:
            yield f"{change} is cut, and vLLM runs {reply.kernels}"


if __name__ == "__main__":
    failed = False
    for sm in map(int, sys.argv[1].split(",")) if sys.argv[1:] else CARDS:
        with Card(sm) as card:
            for name in sys.argv[2:] or sorted(path.name for path in CHECKPOINTS.iterdir() if path.is_dir()):
                try:
                    problem = card.plan(name, workload="interactive")
                except UnansweredError as error:
                    print(f"SM {sm}, {name}: vLLM refuses the model. {error}", flush=True)
                    continue
                model, found = problem.deployment.checkpoint, disagreements(card, problem)
                built = problem.deployment.kernels(knobs.ATTENTION, {}) or "not built"
                print(f"SM {sm}, {name}: {built}, slice of {model.slice and model.slice.layers}", *found, sep="\n  ")
                sys.stdout.flush()
                failed |= bool(found)
    sys.exit(failed)
