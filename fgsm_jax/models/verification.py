"""Checks an imported checkpoint's forward pass against its own batch-norm statistics.

The statistics were gathered by the true forward pass, so on the data it was trained on, any
other one gives activations that fit them worse.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fgsm_jax import arrays, console, sampling
from fgsm_jax.errors import InputError
from fgsm_jax.models import fit, readings
from fgsm_jax.models.network import Classifier, Network
from fgsm_jax.models.readings import Scaling

MOST_MISFIT = 0.3
"""Right readings of small networks gave 0.06 to 0.17, and most wrong ones over 0.3."""

_SAMPLE = 128
_TIE_RATIO, _TIE_SLACK = 1.3, 0.01
# Statistics lag behind the weights, which alone can favour a wrong reading by this much.
_NOISE_RATIO = 1.1
_MOST_DISAGREEMENT = 0.03
_SIGNIFICANT_Z = 3
# So many batch norms settle these first, where a wrong guess further on cannot mislead the search,
# and so many readings go on.
_FIRST_QUESTIONS = ((1, ("normalization", "stride", "pool"), 6), (3, ("activation",), 2))
_LATER_QUESTIONS = ("shortcut", "padding", "stem", "activation", "normalization")


def verified(
    classifier: Classifier,
    images: np.ndarray,
    labels: np.ndarray | None = None,
    accept_misfit: bool = False,
    training_scaling: Scaling | None = None,
) -> Classifier:
    """The classifier under the one reading that fits. Others than unverified imports pass through.

    Args:
        classifier: Its stated choices are kept, and the rest are searched.
        images: Checked images, which must be of its shape. A fair sample of them is used.
        labels: They tell apart readings that fit equally but differ clearly in accuracy.
        accept_misfit: Where no reading fits, keep the classifier's own and record the misfit.
        training_scaling: The mean and std of the training images, as one more candidate.
    """
    classifier.check_shape(images.shape)
    reading = classifier.origin.reading
    if reading is None or reading.misfit is not None:
        return classifier
    rows = sampling.fair_rows(np.zeros(len(images), int) if labels is None else labels, _SAMPLE)
    sample = arrays.unit_floats(images[rows])
    search = _Search(classifier, sample, None if labels is None else labels[rows], training_scaling)
    accepted = False
    try:
        network = search.settle()
    except InputError:
        if not accept_misfit:
            raise
        classifier.check_reading()
        network, accepted = classifier.network, True
    misfit = round(search.fit(network).misfit, 3)
    reading = dataclasses.replace(reading, lacking=(), misfit=misfit, accepted=accepted)
    origin = dataclasses.replace(classifier.origin, reading=reading)
    result = Classifier(network, classifier.variables, origin)
    console.say(f"Read the checkpoint as: {readings.describe(result)}")
    return result


class _Search:
    def __init__(
        self,
        classifier: Classifier,
        images: np.ndarray,
        labels: np.ndarray | None,
        training_scaling: Scaling | None,
    ) -> None:
        assert classifier.origin.reading is not None
        self._given, self._variables = classifier.network, classifier.variables
        self._images, self._labels = images, labels
        choices = readings.of(self._given)
        self._stated = {name: choices[name] for name in classifier.origin.reading.stated}
        self._fits: dict[tuple[Network, int | None], tuple[fit.Fit, float]] = {}

        # The sample's own moments would fit shifted images too, so they are only ever suggested.
        mean, std = images.mean((0, 1, 2)), np.maximum(images.std((0, 1, 2)), 1e-3)
        self._suggested = Scaling(tuple(mean.tolist()), tuple(std.tolist()))
        extras = self._stated.get("normalization"), training_scaling, self._suggested
        self._answers = readings.alternatives(self._given, [each for each in extras if each])
        self._answers["pool"] = [{"stem_pool": size} for size in readings.POOLS]
        self._answers["stride"] = [{"first_stride": stride} for stride in (1, 2, 3)]

    def fit(self, network: Network, depth: int | None = None, bound: float = math.inf) -> fit.Fit:
        known, known_bound = self._fits.get((network, depth), (fit.Fit(math.inf), -1))
        if known.misfit == math.inf and known_bound < bound:
            known = fit.measure(network, self._variables, self._images, depth, bound)
            self._fits[network, depth] = known, bound
        return known

    def settle(self) -> Network:
        """The reading to use, or an error that names the one that fits."""
        own = self._best(self._stated, self._given)
        free = self._best({}, own) if self._stated else own
        misfit, lowest = self.fit(own).misfit, self.fit(free).misfit
        if lowest > MOST_MISFIT:
            raise _refusal(
                f"No usual forward pass fits the checkpoint's batch-norm statistics on these "
                f"images: the lowest misfit is {lowest:.2f}, and the limit is {MOST_MISFIT}. "
                "Check the data set and --image-size; or the network is not one that can be read."
            )
        if misfit > min(_tie_limit(lowest), MOST_MISFIT) or self._is_less_accurate(own, free):
            raise _refusal(
                f"The stated reading does not fit the checkpoint's batch-norm statistics (misfit "
                f"{misfit:.2f}). This one does ({lowest:.2f}): {_flags(free, self._given)}."
            )
        chosen = self._most_usual(own)
        scaling = readings.of(chosen)["normalization"]
        if scaling == self._suggested and "normalization" not in self._stated:
            raise _refusal(
                "No usual normalization fits the checkpoint's batch-norm statistics, but the "
                "mean and std of these images do. If the model was trained so, state the exact "
                f"values, as in {readings.flags({'normalization': scaling})}."
            )
        return chosen

    def _best(self, fixed: Mapping[str, Any], network: Network) -> Network:
        """The best reading near `network`, or near the few that fit the first layers best."""
        starts = [network]
        for depth, questions, kept in _FIRST_QUESTIONS:
            variants = [
                each for start in starts for each in self._variants(start, questions, fixed)
            ]
            variants.sort(key=lambda each: self.fit(each, depth).misfit)
            starts = variants[:kept]
        limit = _tie_limit(self.fit(starts[0], depth).misfit)
        starts = [each for each in (*starts, network) if self.fit(each, depth).misfit <= limit]
        return self._lowest([self._improved(start, fixed) for start in starts])

    def _improved(self, network: Network, fixed: Mapping[str, Any]) -> Network:
        """Changes one answer at a time until none can be bettered."""
        previous = None
        while network != previous:
            previous = network
            for question in _LATER_QUESTIONS:
                network = self._lowest(self._variants(network, [question], fixed))
        return network

    def _most_usual(self, best: Network) -> Network:
        """Among readings that fit about equally, the most usual, if the choice hardly matters."""
        limit, chosen = min(_tie_limit(self.fit(best).misfit), MOST_MISFIT), best
        for question in _LATER_QUESTIONS:
            variants = self._variants(chosen, [question], self._stated)
            tied = [each for each in variants if self.fit(each, bound=limit).misfit <= limit]
            tied = [a for a in tied if not any(self._is_less_accurate(a, b) for b in tied)]
            usual, lowest = tied[0], self._lowest(tied)
            differs = self.fit(usual).predictions != self.fit(lowest).predictions
            is_close = self.fit(usual).misfit <= _NOISE_RATIO * self.fit(lowest).misfit
            if np.mean(differs) > _MOST_DISAGREEMENT and not is_close:
                raise _refusal(
                    "Two readings fit the checkpoint's batch-norm statistics about equally, and "
                    f"predict differently. State the right one: {_flags(usual, lowest)} or "
                    f"{_flags(lowest, usual)}."
                )
            chosen = usual
        return chosen

    def _variants(
        self, network: Network, questions: Sequence[str], fixed: Mapping[str, Any]
    ) -> list[Network]:
        """Every combination of answers, the most usual first."""
        variants = [network]
        for question in questions:
            variants = [
                readings.applied(variant, {**answer, **fixed})
                for variant in variants
                for answer in [*self._answers[question], {}]
            ]
        return list(dict.fromkeys(variants))

    def _lowest(self, variants: list[Network]) -> Network:
        known = (self._fits[each, None][0] for each in variants if (each, None) in self._fits)
        bound = min((each.misfit for each in known), default=math.inf)
        for variant in variants:
            bound = min(bound, self.fit(variant, bound=_tie_limit(bound)).misfit)
        return min(variants, key=lambda each: self._fits[each, None][0].misfit)

    def _is_less_accurate(self, one: Network, other: Network) -> bool:
        """A sign test on the images that just one of the two gets right."""
        if self._labels is None:
            return False
        mine, theirs = (self.fit(each).predictions == self._labels for each in (one, other))
        wins, losses = np.sum(mine & ~theirs), np.sum(theirs & ~mine)
        return bool(losses - wins > _SIGNIFICANT_Z * math.sqrt(wins + losses))


def _tie_limit(misfit: float) -> float:
    return _TIE_RATIO * misfit + _TIE_SLACK


def _flags(network: Network, other: Network) -> str:
    theirs = readings.of(other)
    return readings.flags({k: v for k, v in readings.of(network).items() if v != theirs[k]})


def _refusal(message: str) -> InputError:
    return InputError(
        f"{message} If the reading is right and the images differ from the training data, pass "
        "--accept-misfit (accept_misfit=True in Python)."
    )
