"""Several hosts, played by threads that meet wherever real ones exchange arrays."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from fgsm_jax import compilation, evaluate, hosts
from fgsm_jax.evaluation import scheduler
from tests.support import linear_problem


def on_hosts(count, function, monkeypatch):
    here, barrier, table = threading.local(), threading.Barrier(count, timeout=120), [None] * count

    def gather(value):
        table[here.index] = np.array(value)
        barrier.wait()
        gathered = np.stack(table)
        barrier.wait()
        return gathered

    def host(index):
        here.index = index
        return function(index)

    monkeypatch.setattr(hosts, "gather", gather)
    monkeypatch.setattr(hosts, "count", lambda: count)
    monkeypatch.setattr(hosts, "index", lambda: here.index)
    monkeypatch.setattr(compilation, "enable_cache", lambda: None)
    # Threads that shared several CPU devices could wait for each other's programs.
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(host, range(count)))


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.slow_after_first
def test_any_number_of_hosts_attacks_every_example_even_if_they_disagree(count, monkeypatch):
    rng = np.random.default_rng(count)
    model, images, labels, radii = linear_problem(int(rng.integers(2, 12)) + 2 * (5 - count))
    disputed, eps = int(radii.argmax()), float(np.median(radii))

    def attack(index):
        def own(x):  # The last host gets one clean image wrong.
            flips = (index == count - 1) & (x == images[disputed]).all((1, 2, 3))
            return model(x) * (1 - 2 * flips[:, None])

        return evaluate(own, images, labels, eps=eps, suite=["fgsm", "pgd-8-2"])

    expected = (radii > eps) & (np.arange(len(radii)) != disputed)
    for report in on_hosts(count, attack, monkeypatch):
        np.testing.assert_array_equal(report.robust, expected)
        changes = np.abs(report.adversarial - images).max((1, 2, 3))
        assert (np.delete(changes, disputed) > 0).all()


def test_an_example_that_was_not_attacked_never_counts_as_robust(monkeypatch):
    monkeypatch.setattr(scheduler, "run", lambda *_: None)
    with pytest.raises(RuntimeError, match="did not finish on 24 examples"):
        evaluate(*linear_problem()[:3], suite="fgsm")


def test_several_hosts_keep_no_compilation_cache(monkeypatch):
    monkeypatch.setattr(hosts, "count", lambda: 2)
    try:
        compilation.enable_cache()
        assert not jax.config.jax_enable_compilation_cache
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation.compilation_cache.reset_cache()
