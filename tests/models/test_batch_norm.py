"""Batch norm over groups, and the form that accelerators run, beside Flax's own layer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import devices
from fgsm_jax.devices import BATCH_AXIS, SPLIT, WHOLE
from fgsm_jax.models import batch_norm
from tests import support

RNG = np.random.default_rng(0)
INPUTS, WEIGHTS = RNG.normal(1, 2, (2, 16, 3, 2, 5))
SCALE, BIAS = RNG.normal(size=(2, 5))


def derivatives(layer, total):
    def loss(x, weights, scale, bias):
        return (layer(x, scale, bias) * weights).sum()

    def penalty(*args):
        return jnp.square(jax.grad(loss)(*args)).sum()

    def every_order(x, weights):
        first, second = (jax.grad(f, (0, 2, 3))(x, weights, SCALE, BIAS) for f in (loss, penalty))
        forward_mode = jax.jvp(lambda x: layer(x, SCALE, BIAS), (x,), (weights,))
        return (*forward_mode, first[0], second[0]), total((*first[1:], *second[1:]))

    return every_order


@pytest.mark.parametrize("on_accelerator", [False, True])
@pytest.mark.parametrize("size", [2, 8, 16])
@pytest.mark.slow_after_first
def test_each_group_is_normalised_by_itself_on_any_devices(size, on_accelerator, float64, request):
    if on_accelerator:
        request.getfixturevalue("as_accelerator")
    jax.clear_caches()

    def flax_layer(x, scale, bias):
        norm = nn.BatchNorm(False, epsilon=1e-5, param_dtype=float)
        stats = {"mean": 0 * bias, "var": 0 * bias}
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": stats}
        groups = [norm.apply(variables, part, mutable=True)[0] for part in jnp.split(x, 16 // size)]
        return nn.silu(jnp.concatenate(groups))

    def our_layer(x, scale, bias):
        with batch_norm.group_size(size):
            return batch_norm.in_training(x, scale, bias, nn.silu)[0]

    ours = jax.shard_map(
        derivatives(our_layer, lambda parts: jax.lax.psum(parts, BATCH_AXIS)),
        mesh=devices.mesh_of(),
        in_specs=SPLIT,
        out_specs=(SPLIT, WHOLE),
        check_vma=False,
    )
    found, expected = (jax.jit(f)(INPUTS, WEIGHTS) for f in (ours, derivatives(flax_layer, tuple)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), found, expected)


def test_groups_on_one_device_leave_only_the_gradients_collective():
    def collectives(size):
        trainer, state, batch = support.setup("fgsm", changes={"train.norm_group": size})
        text = support.stepper(trainer, jax.device_count()).lower(state, batch).compile().as_text()
        return text.count(" all-reduce(") + text.count(" all-reduce-start(")

    assert collectives(2) <= 1 and (collectives(None) > 4 or jax.device_count() == 1)


def test_groups_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(fgsm_jax.InputError, match="norm_group=5 must divide the batch of 32"):
        fgsm_jax.train(support.tiny({"train.norm_group": 5}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
