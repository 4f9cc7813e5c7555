"""What the scheduler costs: passes, compiled shapes and waits of the host."""

import jax
import numpy as np
import pytest

from fgsm_jax import evaluate
from fgsm_jax.evaluation import jax_model, scheduler
from fgsm_jax.evaluation.fab import FAB
from fgsm_jax.evaluation.square import Square
from tests.support import linear_problem

MODEL, IMAGES, LABELS, RADII = linear_problem(100, classes=5)
EPS = float(np.median(RADII))


def test_the_reported_passes_are_those_that_the_model_sees():
    seen = []

    def count(rows):
        jax.debug.callback(lambda rows: seen.append(len(rows)), rows)
        return rows

    @jax.custom_vjp
    def counted(images):
        return count(images)

    counted.defvjp(lambda images: (count(images), None), lambda _, slope: (count(slope),))
    suite = ["pgd-5-2", FAB(3), Square(7)]
    report = evaluate(lambda x: MODEL(counted(x)), IMAGES, LABELS, eps=EPS, suite=suite)
    jax.effects_barrier()
    assert report.passes == sum(seen) > report.passes_after["square"] > 50 * (24 + 36 + 8)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU widens its batches")
@pytest.mark.slow
def test_only_a_long_attack_takes_the_wide_batch_and_its_verdicts_are_right(monkeypatch):
    monkeypatch.setattr(jax_model, "_WEIGHT_COUNTS_TO_WIDEN", range(10**6))
    model, images, labels, radii = linear_problem(2000)

    def most_rows(**options):
        rows = []
        report = evaluate(
            lambda x: rows.append(len(x)) or model(x), images, labels, eps=EPS, **options
        )
        assert report.robust.tolist() == (radii > EPS).tolist()
        return max(rows)

    assert most_rows(suite="pgd-50-4") == 4 * most_rows(suite="pgd-10-1")
    assert most_rows(suite="pgd-50-4", batch_size=256) <= 256


def test_all_attacks_share_the_models_programs():
    traces = []

    def traced(images):
        traces.append(len(images))
        return MODEL(images)

    suite = ["fgsm", "pgd-8-2", "cw-8-1", "apgd-ce", FAB(3), Square(7)]
    evaluate(traced, IMAGES, LABELS, eps=EPS, suite=suite, batch_size=64)
    # A forward and a gradient program in each shape, and two traces for the checks.
    assert len(set(traces)) <= 3 and len(traces) <= 2 * len(set(traces)) + 2


def test_on_an_accelerator_the_host_seldom_waits_and_never_for_the_last_step(
    as_accelerator, monkeypatch
):
    step, fetch, steps, waits = scheduler._Block._step, scheduler._fetch, [], []
    monkeypatch.setattr(
        scheduler._Block, "_step", lambda self: steps.append(step(self)) or steps[-1]
    )

    def fetching(values):
        waits.append([len(steps) - 1 - at for at, each in enumerate(steps) if each is values])
        return fetch(values)

    monkeypatch.setattr(scheduler, "_fetch", fetching)
    model, images, labels, radii = linear_problem(100)
    report = evaluate(model, images, labels, eps=0.02, suite="pgd-50-1")
    np.testing.assert_array_equal(report.robust, radii > 0.02)
    *during, final = waits
    assert len(steps) == 51 and len(waits) <= 3 and final == []
    assert all(queued_after > 0 for (queued_after,) in during)


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_a_set_larger_than_the_devices_hold_goes_in_blocks(on_accelerator, monkeypatch, request):
    if on_accelerator:
        request.getfixturevalue("as_accelerator")
    monkeypatch.setattr(scheduler, "_BYTES_OF_IMAGES_ON_A_DEVICE", 7 * IMAGES[0].nbytes)
    report = evaluate(MODEL, IMAGES, LABELS, eps=EPS, suite="cw-20-3", batch_size=16)
    np.testing.assert_array_equal(report.robust, RADII > EPS)
