"""The compilation cache stays bounded, heals itself, and never ends a run."""

import os
import subprocess
import sys

import jax
import pytest

from fgsm_jax import compilation

EVALUATE_CLOSURE = """
import jax, numpy as np, fgsm_jax
weights = np.random.default_rng().normal(size=(192, 4096)).astype(np.float32)
def model(x):
    return jax.numpy.tanh(x.reshape(len(x), -1) @ weights)[:, :4]
images = np.random.default_rng(0).uniform(size=(8, 8, 8, 3))
fgsm_jax.compilation.enable_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(fgsm_jax.evaluate(model, images, model(images).argmax(1), suite="fgsm").count)
"""


def run_script(cache_home):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_home)}
    command = [sys.executable, "-W", "ignore::UserWarning", "-c", EVALUATE_CLOSURE]
    assert subprocess.run(command, env=environment, capture_output=True).stdout == b"8\n"


@pytest.mark.slow
def test_weights_stay_out_of_the_cache_and_a_truncated_entry_is_replaced(tmp_path):
    run_script(tmp_path)
    sizes = {path: path.stat().st_size for path in tmp_path.glob("fgsm_jax/xla/*-cache")}
    assert 0 < sum(sizes.values()) < 192 * 4096 * 4 / 2
    largest = max(sizes, key=sizes.get)
    largest.write_bytes(largest.read_bytes()[:100])
    run_script(tmp_path)
    assert largest.stat().st_size == pytest.approx(sizes[largest], rel=0.1)


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_does_not_end_a_run(tmp_path):
    (tmp_path / "file").touch()
    run_script(tmp_path / "file")


def test_xlas_own_caches_are_off():
    assert jax.config.jax_persistent_cache_enable_xla_caches == "none"


def test_the_oldest_entries_past_the_limit_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "MAX_CACHE_BYTES", 250)
    (tmp_path / "last-pruned").touch()
    for age in range(4):
        (path := tmp_path / f"{age}-cache").write_bytes(bytes(100))
        os.utime(path, (1000 - age, 1000 - age))
    compilation.prune_cache(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*-cache")) == ["0-cache", "1-cache"]
