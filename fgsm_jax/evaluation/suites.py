"""Named sequences of attacks."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from fgsm_jax.errors import InputError, unknown
from fgsm_jax.evaluation import race
from fgsm_jax.evaluation.apgd import APGD, MarginAPGD
from fgsm_jax.evaluation.attack import Attack, External
from fgsm_jax.evaluation.fab import FAB
from fgsm_jax.evaluation.losses import log_odds_of_error
from fgsm_jax.evaluation.pgd import PGD
from fgsm_jax.evaluation.randomized import AveragedAPGD
from fgsm_jax.evaluation.square import Square

Stage = Attack | External
Suite = str | Attack | Sequence[str | Stage]

_AUTOATTACK = (APGD(), APGD(targeted=True), FAB(), Square())
_NAMED: dict[str, Sequence[Attack]] = {
    "fgsm": [PGD(steps=1, restarts=1, random_start=False)],
    "cw": [PGD(loss="margin")],
    "apgd": _AUTOATTACK[:2],
    "autoattack": _AUTOATTACK,
    "race": race.STAGES,
    "rand": [AveragedAPGD(), AveragedAPGD(on_dlr=True)],
    **{attack.name: [attack] for attack in _AUTOATTACK},
}


def stages(suite: Suite | External) -> list[Stage]:
    """The attacks of a name, or of a sequence of names and attacks, in order."""
    if isinstance(suite, Attack | External):
        return [suite]
    if isinstance(suite, str):
        if match := re.fullmatch(r"(pgd|cw)-(\d+)-(\d+)", suite):
            loss = "margin" if match[1] == "cw" else "cross-entropy"
            return [PGD(int(match[2]), int(match[3]), loss=loss)]
        if suite not in _NAMED:
            raise unknown("suite", suite, ["pgd-50-10", *_NAMED])
        return list(_NAMED[suite])
    if not isinstance(suite, Sequence) or not suite:
        raise InputError(f"A suite is a name, an attack or a list of them, not {suite!r}.")
    return [stage for part in suite for stage in stages(part)]


def name(attacks: Sequence[Stage]) -> str:
    known = (name for name in _NAMED if stages(name) == list(attacks))
    return next(known, "+".join(attack.name for attack in attacks))


def is_rand(attacks: Sequence[Stage]) -> bool:
    """Whether the attacks take the model for a randomised one."""
    kinds = {isinstance(attack, AveragedAPGD) for attack in attacks}
    if len(kinds) > 1:
        raise InputError(
            "The suite rand is for randomised models, and no other attack is. Use it alone."
        )
    return kinds.pop()


def add_margin_runs(attacks: Sequence[Stage], is_flat: bool, is_saturated: bool) -> list[Stage]:
    """Follows each attack that the logits' scale weakens with the same runs on the margin.

    Args:
        is_flat: Whether the logits are too close for cross-entropy to aim at the nearest class.
        is_saturated: Whether they are too far apart for cross-entropy to have a gradient.
    """
    # APGD-T, FAB and race do not depend on the scale, so they make up for FGSM and APGD-CE.
    is_compensated = not {attack.name for attack in attacks} <= {"fgsm", "apgd-ce", "square"}
    extended: list[Stage] = []
    for attack in attacks:
        extended.append(attack)
        if isinstance(attack, PGD) and attack.objective is log_odds_of_error:
            if is_flat and not (attack.is_fgsm and is_compensated):
                extended.append(dataclasses.replace(attack, loss="margin"))
        elif type(attack) is APGD and (is_flat or is_saturated) and not is_compensated:
            extended.append(MarginAPGD(steps=attack.steps))
    return extended


def select_gradient_attacks(attacks: Sequence[Stage]) -> list[Stage]:
    """Returns the attacks that follow the gradient of the model under attack."""
    return [
        attack
        for attack in attacks
        if isinstance(attack, External)
        or any(move.loss and not move.is_on_source for move in attack.moves())
    ]


def passes(attacks: Sequence[Stage], num_classes: int) -> float:
    """The passes spent on an example that survives. The official attacks cost what ours do."""
    own = (_NAMED[each.name][0] if isinstance(each, External) else each for each in attacks)
    return sum(attack.passes(num_classes) for attack in own)


def settings(attacks: Sequence[Stage], eps: float, num_classes: int) -> list[dict[str, Any]]:
    return [
        {"name": attack.name, "runs": attack.runs(num_classes), **attack.settings(eps)}
        for attack in attacks
    ]
