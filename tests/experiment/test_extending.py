"""What researchers bring: callbacks, optimisers, NNX models and extra data."""

import subprocess
import sys

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from PIL import Image

import fgsm_jax
from fgsm_jax import InputError, devices, train
from fgsm_jax.studies import costs
from fgsm_jax.training.feed import Feed
from tests import support
from tests.support import Small, tiny

pytestmark = pytest.mark.usefixtures("elsewhere")

QUICK = {"model.name": Small, "monitor.size": 0}


def test_callbacks_get_each_line_with_the_rate_the_terms_and_logged_means():
    def pull(step):
        step.log("when", step.clock.step)
        return 0.25

    lines = []
    changes = QUICK | {"method.losses": pull, "train.schedule": "cyclic"}
    run = train(tiny(changes), "run", callbacks=[lines.append])
    assert lines == run.history and [line["when"] for line in lines] == [1.5, 5.5]
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.0375, 0.0625])
    for line in lines:
        assert line["loss"] == pytest.approx(line["cross_entropy_loss"] + 0.25)
        assert line["pull_loss"] == 0.25
    assert "when" in [axes.get_title() for axes in run.figure().axes]


def test_a_callback_that_raises_loses_no_work():
    with pytest.raises(ZeroDivisionError):
        train(tiny(QUICK), "run", callbacks=[lambda line: 1 / (line["epoch"] - 2)])
    assert len(train(tiny(QUICK), "run", callbacks=[lambda _: 1 / 0]).history) == 2


@pytest.mark.parametrize("name", ["loss", "epoch", "pgd_accuracy", "cross_entropy_loss"])
def test_a_logged_name_cannot_replace_one_of_ours(name):
    with pytest.raises(InputError, match=name):
        train(tiny(QUICK | {"method.losses": lambda step: step.log(name, 1) or 0.0}), "run")


def signed(learning_rate, *, gain: float = 1.0):
    return optax.chain(
        optax.scale_by_sign(), optax.scale(gain), optax.scale_by_learning_rate(learning_rate)
    )


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({"train.optimizer": signed, "train.signed_gain": 0.5}, 0.05),
        ({"train.optimizer": "optax:sign_sgd"}, 0.1),
        ({"train.optimizer": optax.sign_sgd(0.02)}, 0.02),
    ],
)
def test_any_optax_optimiser(changes, size):
    trainer, state, batch = support.setup(changes=changes)
    after = support.stepper(trainer)(state, batch)[0]
    before, now = (ravel_pytree(each.variables["params"])[0] for each in (state, after))
    np.testing.assert_allclose(np.abs(now - before), size, atol=1e-6)


def test_another_optimiser_object_is_another_run():
    train(tiny(QUICK | {"train.optimizer": optax.adam(1e-3)}), "run")
    assert train(tiny(QUICK | {"train.optimizer": optax.adam(1e-3)}), "run")
    with pytest.raises(InputError, match=r"train\.optimizer computes has changed"):
        train(tiny(QUICK | {"train.optimizer": optax.adam(1e-3, b2=0.9)}), "run")


def test_clip_norm_bounds_the_whole_gradient():
    trainer, state, batch = support.setup(
        changes={"train.clip_norm": 0.01, "train.weight_decay": 0}
    )
    after = support.stepper(trainer)(state, batch)[0]
    before, now = (ravel_pytree(each.variables["params"])[0] for each in (state, after))
    assert np.linalg.norm(now - before) == pytest.approx(0.1 * 0.01, rel=1e-3)


class Net(nnx.Module):
    def __init__(self, num_classes, *, rate: float = 0.0, rngs):
        self.hidden = nnx.Linear(64, 16, rngs=rngs)
        self.norm, self.drop = (
            nnx.BatchNorm(16, momentum=0.9, rngs=rngs),
            nnx.Dropout(rate, rngs=rngs),
        )
        self.out = nnx.Linear(16, num_classes, rngs=rngs)

    def __call__(self, images):
        return self.out(
            self.drop(jnp.tanh(self.norm(self.hidden(images.reshape(len(images), -1)))))
        )


@pytest.mark.slow
def test_an_nnx_model_trains_and_loads_with_its_options():
    changes = {"model.name": f"{__name__}:Net", "model.net_rate": 0.1, "train.epochs": 10}
    run = train(tiny(changes | {"eval.suites": "pgd-2-1"}), "run")
    assert run.clean_accuracy > 0.6
    loaded, images = fgsm_jax.load("run"), support.random_data(4, (8, 8, 1))[0] / np.float32(255)
    own, variables = Net(10, rate=0.1, rngs=nnx.Rngs(5)), loaded.variables
    for path, value in (variables["params"] | variables["batch_stats"]).items():
        layer, name = path.split(".")
        getattr(getattr(own, layer), name)[...] = value
    own.eval()
    normalized = (images - np.float32(loaded.network.mean)) / np.float32(loaded.network.std)
    np.testing.assert_allclose(loaded(images), own(normalized), atol=1e-5)
    assert np.abs(variables["batch_stats"]["norm.mean"]).max() > 0.01


@pytest.mark.parametrize("model", [Net, Net(4, rngs=nnx.Rngs(1))], ids=["class", "instance"])
def test_an_nnx_model_gives_on_four_devices_what_it_gives_on_one(model):
    data = support.random_data(8, (8, 8, 1))
    trainer, state, batch = support.setup(changes={"model.name": model}, data=data)
    states = (
        jax.device_get(support.stepper(trainer, n)(jax.device_get(state), batch)[0]) for n in (1, 4)
    )
    chex.assert_trees_all_close(*states, atol=1e-5)


def numbered(count, first=0):
    """Images that hold their own number."""
    numbers = np.arange(first, first + count, dtype=np.uint8)
    return np.broadcast_to(numbers[:, None, None, None], (count, 5, 5, 1)), np.arange(count) % 2


@pytest.mark.parametrize(("stream", "count"), [(False, 1), (True, 4)])
def test_extra_data_fills_its_share_and_real_images_come_in_whole_passes(stream, count):
    images, labels = numbered(100, first=40)
    np.savez("extra.npz", image=images, label=labels)
    config = tiny({"data.extra": "extra.npz", "data.train_size": None, "train.batch_size": 8})
    data = fgsm_jax.load_data(config, numbered(40) * 2)
    rows = fgsm_jax.make_trainer(config, data).extra_rows
    mesh = devices.mesh_of(support.some_devices(count))
    feed = Feed(data, mesh, seed=0, batch_size=8, depth=1, stream=stream, extra_rows=rows)
    batches = [jax.device_get(feed.batches(step, step + 1)) for step in range(26)]
    seen = np.array([batch.images[0, :, 0, 0, 0] for batch in batches])
    assert ((seen >= 40).sum(axis=1) == 5).all() and len(set(seen[:, 3:].ravel())) > 60
    assert [len(set(seen[first : first + 13, :3].ravel())) for first in (0, 13)] == [39, 39]
    np.testing.assert_array_equal([batch.labels[0] for batch in batches], seen % 2)
    assert seen[0].tolist()[:3] == np.random.RandomState([0, 0]).permutation(40)[:3].tolist()


def test_extra_data_from_a_folder_and_its_faults(tmp_path):
    for label in (3, 7):
        (tmp_path / f"more/{label}").mkdir(parents=True)
        Image.new("RGB", (8, 8), (label,) * 3).save(tmp_path / f"more/{label}/a.png")
    extra = fgsm_jax.load_data(tiny({"data.extra": "more", "data.dir": tmp_path})).extra
    assert extra.labels.tolist() == extra.images[:, 0, 0, 0].tolist() == [3, 7]
    with pytest.raises(InputError, match="one shape"):
        train(tiny({"data.extra": lambda: numbered(4)}), "run")
    with pytest.raises(InputError, match="state for each example"):
        train(tiny({"data.extra": "more", "data.dir": tmp_path}, ["digits", "pgi"]), "run")


def test_an_fgsm_epoch_of_preactresnet_18_is_278_tflop():
    config = fgsm_jax.override(fgsm_jax.compose(), {"train.epochs": 1, "monitor.size": 0})
    data = fgsm_jax.load_data(config, support.random_data(128, (32, 32, 3), classes=10))
    assert costs.operations(config, data)[0] * 50_000 / 128 == pytest.approx(278e12, rel=0.005)


def test_results_record_the_arithmetic_of_training(tmp_path):
    def linear(num_classes):
        return nn.Sequential([lambda x, train: x.reshape(len(x), -1), nn.Dense(num_classes)])

    def until_fooled(step):
        logits_fn = step.frozen_logits()

        def is_right(carry):
            return (carry[0] < 3) & (logits_fn(carry[1]).argmax(1) == step.labels).all()

        return jax.lax.while_loop(is_right, lambda c: (c[0] + 1, c[1] / 2), (0, step.start))[1]

    config = tiny({"model.name": linear, "monitor.size": 0})
    # Two forward passes, an input gradient and a weight gradient, for 128 images twice.
    expected = 4 * (2 * 64 * 10) * 128 * 2 / 1e15
    for _ in ("trained", "read back"):
        found = fgsm_jax.train(config, tmp_path / "fgsm").results["training_pflop"]
        assert found == pytest.approx(expected, rel=1e-9, abs=0)
    config.method.attack = until_fooled
    assert fgsm_jax.train(config, tmp_path / "loop").results["training_pflop"] is None


def test_importing_changes_no_setting():
    script = """
import os, jax
before = dict(jax.config.values), dict(os.environ)
import fgsm_jax
now = {name: jax.config.values[name] for name in before[0]}
assert now == before[0] and "EPATH_USE_TF" not in os.environ
"""
    subprocess.run(["env", "-u", "EPATH_USE_TF", sys.executable, "-c", script], check=True)


def test_a_loss_can_penalise_the_weights():
    def decay(step):
        return sum(0.25 * jnp.square(leaf).sum() for leaf in jax.tree.leaves(step.weights))

    results = []
    for changes in ({"method.losses": decay, "train.weight_decay": 0}, {"train.weight_decay": 0.5}):
        trainer, state, batch = support.setup(changes=changes)
        results.append(support.stepper(trainer)(state, batch)[0].variables)
    chex.assert_trees_all_close(*results, atol=1e-6)


def test_the_configs_decay_and_momentum_reach_an_optimiser_or_are_refused():
    trainer, state, _ = support.setup(
        changes={"train.optimizer": "optax:adamw", "train.weight_decay": 0.5}
    )
    params = state.variables["params"]
    updates, _ = trainer.optimizer.update(
        jax.tree.map(jnp.zeros_like, params), state.optimizer, params
    )
    chex.assert_trees_all_close(updates, jax.tree.map(lambda leaf: -0.05 * leaf, params), atol=1e-7)
    with pytest.raises(InputError, match="no effect"):
        support.setup(changes={"train.optimizer": "optax:adam", "train.weight_decay": 0.5})
    assert support.setup(
        changes={"train.optimizer": lambda rate: optax.MultiSteps(optax.sgd(rate), 2)}
    )


class Flagged(Net):
    def __init__(self, num_classes, *, width: int = 16, rngs):
        super().__init__(num_classes, rngs=rngs)
        self.calls, self.gain = nnx.Variable(jnp.int32(0)), jnp.ones(num_classes)
        self.unused = nnx.Param(jnp.zeros(width))

    def __call__(self, images, training=False):
        self.calls[...] += training
        return self.gain * super().__call__(images)


def test_an_nnx_model_with_a_flag_a_counter_and_an_array_is_fine_tuned_and_reopened():
    changes = {"model.name": Flagged, "model.flagged_width": 3, "train.average_window": 0.5}
    first = train(tiny(QUICK | changes), "first")
    assert first.classifier.variables["batch_stats"]["calls"] == 8
    second = train(tiny({"model.init_from": "first", "monitor.size": 0}), "second")
    assert fgsm_jax.load("second").digest() == second.classifier.digest()


def test_held_out_images_cannot_come_back_as_extra_data_or_from_an_earlier_run():
    np.savez("a.npz", **support.digits_arrays())
    np.savez(
        "b.npz", **support.digits_arrays(1) | {"x_test": 255 - support.digits_arrays()["x_test"]}
    )
    held = {"data.name": "a.npz", "data.validation_size": 32, "eval.split": "validation"}
    with pytest.raises(InputError, match="32 of the validation images"):
        train(tiny(held | {"data.extra": "a.npz"}), "run")
    train(tiny({"data.name": "a.npz", "data.train_size": None, "monitor.size": 0}), "a")
    train(tiny({"data.name": "b.npz", "model.init_from": "a", "monitor.size": 0}), "b")
    with pytest.raises(InputError, match="held out"):
        train(tiny(held | {"model.init_from": "b"}), "run")


def test_evaluate_run_refuses_a_misspelt_field(trained):
    with pytest.raises(InputError, match=r"eval\.suites"):
        fgsm_jax.evaluate_run(trained.workdir, {"eval.suite": "apgd"})
