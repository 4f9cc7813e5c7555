"""Says how long an evaluation is likely to take, and what would be cheaper, before it starts."""

import time
from collections.abc import Sequence

import numpy as np

from fgsm_jax import console, hosts
from fgsm_jax.evaluation import suites
from fgsm_jax.evaluation.ledger import STANDING, Ledger
from fgsm_jax.evaluation.model import AttackedModel

SURVIVING_SHARE = 0.6
"""Of the correctly classified images. It is typical of robust CIFAR-10 models at 8/255."""

_CHEAPER_SUITES = ("race", "apgd", "pgd-20-1")
_FEWEST_PASSES_WORTH_A_LINE = 50


def announce(
    attacks: Sequence[suites.Stage], model: AttackedModel, images: np.ndarray, ledger: Ledger
) -> None:
    """Nearly all the time goes to examples that survive, at the speed of a clean pass."""
    standing, classes = ledger.broken_by == STANDING, model.num_classes
    budget = suites.passes(attacks, classes)
    passes_left = sum(
        suites.passes([attack], classes) * (~runs[standing]).mean(axis=1).sum()
        for attack, runs in zip(attacks, ledger.finished, strict=True)
    )
    if budget < _FEWEST_PASSES_WORTH_A_LINE or not passes_left:
        return
    seconds_per_pass = _seconds_per_pass(model, images) / hosts.count()

    def likely(passes: float) -> str:
        return console.duration(SURVIVING_SHARE * passes * seconds_per_pass)

    message = (
        f"{suites.name(attacks)} on {len(images):,} images will take about {likely(passes_left)}, "
        f"or {console.duration(passes_left * seconds_per_pass)} if no image breaks, plus "
        "compilation."
    )
    choices = [
        f"the suite {name} ({likely(cost * standing.sum())})"
        for name in _CHEAPER_SUITES
        if (cost := suites.passes(suites.stages(name), classes)) < budget / 2
    ]
    if len(images) >= 20:
        fewer = len(images) // 10
        choices.append(f"eval.size={fewer} ({likely(budget * standing.sum() / 10)})")
    console.say(f"{message} Cheaper choices: {', '.join(choices)}." if choices else message)


def _seconds_per_pass(model: AttackedModel, images: np.ndarray) -> float:
    batch, times = model.put(images[np.arange(model.chunk) % len(images)]), []
    for _ in range(2):
        began = time.perf_counter()
        model.forward(batch, exact=True).block_until_ready()
        times.append(time.perf_counter() - began)
    return min(times) / len(batch)
