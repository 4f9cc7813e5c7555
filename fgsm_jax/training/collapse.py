"""What the monitor's history says: catastrophic overfitting, recovery, and the best epoch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

History = Sequence[Mapping[str, Any]]

_LEAST_GAP = 0.1
_MOST_RATIO = 1 / 3
_RECOVERED_SHARE = 0.5


def learned_accuracy(labels: np.ndarray) -> float:
    """The least accuracy on these labels that guessing cannot explain."""
    chance = np.bincount(labels).max() / len(labels)
    return float(chance + max(_LEAST_GAP, 3 * math.sqrt(chance * (1 - chance) / len(labels))))


def is_collapsed(history: History, learned: float) -> bool:
    """Whether the last epoch's weights show catastrophic overfitting.

    They do if PGD leaves far less accuracy than FGSM does, or far less than it once did, and
    that higher accuracy is at least `learned`. The earlier accuracy counts only as far as the
    model still classifies clean images. A collapse lasts until PGD accuracy is half way back.
    """
    now, best = history[-1], max(row["pgd_accuracy"] for row in history)
    expected = max(now["fgsm_accuracy"], min(best, now["clean_accuracy"]))
    found = now["pgd_accuracy"]
    if len(history) > 1 and history[-2].get("collapsed") and found < _RECOVERED_SHARE * best:
        return True
    is_far_below = expected - found >= _LEAST_GAP and found <= _MOST_RATIO * expected
    return expected >= learned and is_far_below


def first_epoch(history: History) -> int | None:
    return next((row["epoch"] for row in history if row.get("collapsed")), None)


def onset(history: History) -> int | None:
    """The epoch at which the collapse that affects the last epoch began, if there is one."""
    healthy = max((row["epoch"] for row in history if not row.get("collapsed")), default=0)
    return healthy + 1 if healthy < len(history) else None


def recovery_epoch(history: History) -> int | None:
    """The epoch since which a run that had collapsed has been healthy."""
    last = max((row["epoch"] for row in history if row.get("collapsed")), default=len(history))
    return last + 1 if last < len(history) else None


def best_epoch(history: History) -> int | None:
    """The epoch with the highest PGD accuracy; the later one in a tie."""
    scores = [(row["pgd_accuracy"], row["epoch"]) for row in history if "pgd_accuracy" in row]
    return max(scores)[1] if scores else None
