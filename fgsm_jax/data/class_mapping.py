"""Orders class names, and matches a data set's classes with a model's logits."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from fgsm_jax.errors import InputError


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Returns the names in numeric order if all are numbers, and otherwise in string order."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if _are_numbers(ordered) else ordered


def match_class_names(names: Sequence[str], reference: Sequence[str], subject: str) -> np.ndarray:
    """Returns the index in `reference` of each name.

    Case, Unicode normalisation and leading zeros are ignored where that leaves one candidate.

    Args:
        subject: What `names` and `reference` belong to, for the error message.
    """
    exact: dict[str, list[int]] = {}
    normalized: dict[str, list[int]] = {}
    for index, name in enumerate(reference):
        exact.setdefault(name, []).append(index)
        normalized.setdefault(_normalize_name(name), []).append(index)
    indices = []
    for name in names:
        candidates = exact.get(name) or normalized.get(_normalize_name(name), [])
        if len(candidates) != 1:
            listed = ", ".join(map(repr, reference[:5])) + ", ..." * (len(reference) > 5)
            fault = "matches several" if candidates else "is not one"
            raise InputError(
                f"The class {name!r} {fault} of the classes ({listed}) in {subject}. Rename it."
            )
        indices.append(candidates[0])
    return np.array(indices, np.int32)


def map_classes_to_logits(
    class_names: Sequence[str], logit_names: Sequence[str], logit_count: int
) -> np.ndarray:
    """Returns the index of each class's logit.

    Classes are matched by name if the model names its logits. Otherwise they are matched by
    position if the counts are equal, or else each name must be the index of its logit.
    """
    are_indices = _are_numbers(class_names) and max(map(int, class_names)) < logit_count
    if tuple(class_names) == tuple(logit_names):
        return np.arange(logit_count, dtype=np.int32)
    if logit_names and not (are_indices and not any(name.isdecimal() for name in logit_names)):
        return match_class_names(class_names, logit_names, "the model")
    if are_indices:
        return np.array(list(map(int, class_names)), np.int32)
    if len(class_names) != logit_count:
        raise InputError(
            f"The data have {len(class_names)} classes, and the model has {logit_count} logits "
            "with no names, so the classes cannot be matched. Name each class directory by the "
            "index of its logit, or add an empty directory for each missing class."
        )
    return np.arange(logit_count, dtype=np.int32)


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _normalize_name(name: str) -> str:
    return str(int(name)) if name.isdecimal() else unicodedata.normalize("NFC", name).casefold()
