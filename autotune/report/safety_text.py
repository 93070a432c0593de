"""The quality of a launch's answers and the result of its soak, in words and as JSON."""

from typing import Any

from autotune.measure.quality import Quality
from autotune.measure.soak import Soak
from autotune.units import format_seconds


def quality_text(quality: Quality, theirs: str = "the baseline") -> str:
    said = []
    if worst := quality.worst:
        said.append(
            f"Against {theirs}'s answers, to a depth of {quality.depth:,} tokens, the KL divergence is "
            f"{kl_text(worst.kl)} (99th percentile {kl_text(worst.kl_p99)}, and {kl_text(quality.noise)} for {theirs} "
            f"against itself), and {worst.same_top:.0%} of {worst.tokens:,} top tokens are the same."
        )
    for recall in quality.recalls:
        against = f"which {theirs} was not asked" if recall.baseline is None else f"and {theirs} {recall.baseline:.0%}"
        said.append(f"It recalls {recall.share:.0%} of {recall.facts} facts at {recall.depth:,} tokens, {against}.")
    return " ".join(said)


def kl_text(kl: float) -> str:
    return f"{kl:.4f}" if kl < 0.1 else f"{kl:.2f}"


def soak_text(soak: Soak) -> str:
    if soak.failure:
        return f"It failed under {soak.failure.traffic} ({soak.failure.cause}): {soak.failure.evidence}"
    missed = "; ".join(f"{kind} ({why})" for kind, why in soak.unreached.items())
    return (
        f"It survived a full batch, a prompt of its full context, and {soak.requests:,} requests of mixed traffic in "
        f"{format_seconds(soak.seconds)}." + f" The soak did not reach: {missed}." * bool(missed)
    )


def quality_json(quality: Quality | None) -> dict[str, Any] | None:
    """The figures of the passage that diverges most, and the recall at each depth."""
    if quality is None:
        return None
    worst = quality.worst
    return {
        "depth": quality.depth,
        **{name: worst and getattr(worst, name) for name in ("kl", "kl_p99", "same_top", "tokens")},
        "noise": quality.noise,
        "recall": [recall.model_dump(exclude={"surely_lost"}) for recall in quality.recalls],
    }


def soak_json(soak: Soak | None) -> dict[str, Any] | None:
    return soak.model_dump(mode="json", exclude={"first_pass_seconds": True, "failure": {"suspects"}}) if soak else None
