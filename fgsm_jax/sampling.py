"""Parts of a data set that represent its classes fairly, whatever order it is stored in."""

import numpy as np


def interleaved(labels: np.ndarray) -> np.ndarray:
    """An order in which the classes take turns in proportion, each keeping its own order."""
    by_class = np.argsort(labels, kind="stable")
    counts = np.bincount(labels)
    ranks = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return by_class[np.argsort((ranks + 0.5) / np.repeat(counts, counts), kind="stable")]


def fair_rows(labels: np.ndarray, count: int) -> np.ndarray:
    """A fixed random sample of rows, stratified by class, in ascending order."""
    # RandomState, unlike Generator, gives the same numbers in every NumPy release.
    random = np.random.RandomState(0)
    shuffled = random.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    count = min(count, len(labels))
    return np.sort(by_class[((np.arange(count) + 0.5) * len(labels) / count).astype(int)])


def is_lopsided(part: np.ndarray, whole: np.ndarray) -> bool:
    """Whether the class counts of a part are too far from the whole's to be chance.

    This is a G-test. A shuffled set fails it about once in ten thousand times or less.
    """
    if not len(part):
        return False
    shares = np.bincount(whole) / len(whole)
    classes, found = np.unique(part, return_counts=True)
    statistic = 2 * (found * np.log(found / (len(part) * shares[classes]))).sum()
    return bool(statistic > 1.5 * (np.count_nonzero(shares) - 1) + 20)
