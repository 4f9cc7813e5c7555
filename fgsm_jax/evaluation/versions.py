"""Versions of the code that decides verdicts. A stored result is valid only under its versions."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

VERSIONS = {
    "verdicts": 1,
    "fgsm": 1,
    "pgd": 1,
    "apgd": 1,
    "fab": 1,
    "square": 1,
    "eot": 1,
    "transfer": 1,
    "round": 2,
}
"""By the word in an attack's name; `round` stands for `race`, and `verdicts` for shared code.

Increment a version when results change. tests/evaluation/test_golden.py detects such a change.
"""

# Release 0.2.0 scored these models with a warning. They are now corrected or refused.
_SUPERSEDED_WARNINGS = {
    "batch_dependence",
    "deterministic_model",
    "flat_logits",
    "nan_gradients",
    "random_model",
    "saturated_loss",
    "short_attack",
    "softmax_outputs",
    "zero_gradients",
}


def get_versions(attack_settings: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Returns the current versions that apply to attacks, given as `suites.settings` lists them."""
    words = {word for attack in attack_settings for word in re.split("[- ]", attack["name"])}
    return {name: version for name, version in VERSIONS.items() if name in {*words, "verdicts"}}


def is_current(report: Mapping[str, Any]) -> bool:
    """Returns whether this release would compute the same stored report."""
    settings = report["settings"]
    stored, current = settings.get("attacks_version"), get_versions(settings["attacks"])
    if isinstance(stored, str):
        # Release 0.2.0 stored a hash of its source files. Its attacks are version 1.
        return set(current.values()) == {1} and _SUPERSEDED_WARNINGS.isdisjoint(report["warnings"])
    return stored == current
