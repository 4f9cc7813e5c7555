"""`Step`: all that a part can ask for during one training step."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fgsm_jax import randomness
from fgsm_jax.devices import BATCH_AXIS
from fgsm_jax.errors import InputError
from fgsm_jax.methods.passes import Model, Pass, Passes
from fgsm_jax.threat import LogitsFn, Threat


class Clock(NamedTuple):
    """How far the run has come. `step` and `epoch` count from 0."""

    step: jax.Array
    steps_per_epoch: int
    epochs: int

    @property
    def epoch(self) -> jax.Array:
        return self.step // self.steps_per_epoch

    @property
    def step_in_epoch(self) -> jax.Array:
        return self.step % self.steps_per_epoch


class Step:
    """One device's share of a training step.

    Passes are cached by the array that they were made at: `step.logits(step.start)` costs
    nothing once the attack has asked for `step.input_gradient(step.start)`. Losses can
    differentiate through anything here except the three sets of images.

    Attributes:
        clean: The augmented images, `[batch, height, width, channels]` in [0, 1].
        start: What the start returned. Attacks and losses can read it.
        adversarial: What the attack returned. Losses can read it.
        labels: Integer classes. After an augmentation that mixes, the class with most weight.
        soft_labels: Each class's weight, `[batch, classes]`, if an augmentation has mixed them.
        indices: Each example's position in the training set.
        augment: Applies each example's crop and flip to an image-shaped array.
        threat: The norm and radius, with the ascent step and projection that go with them.
        eps: The radius of the ball.
        clock: The step and epoch, and the length of the run.
        logged: The scalars that `log` has been given.
    """

    start: jax.Array
    adversarial: jax.Array
    total_loss: Callable[["Step"], jax.Array]

    def __init__(
        self,
        model: Model,
        clean: jax.Array,
        labels: jax.Array,
        *,
        num_classes: int,
        indices: jax.Array,
        threat: Threat,
        key: jax.Array,
        clock: Clock,
        label_smoothing: float = 0.0,
        smoothing_form: str = "all",
        all_passes_move_statistics: bool = False,
    ) -> None:
        self.clean, self.labels, self.indices = clean, labels, indices
        self.num_classes, self.clock = num_classes, clock
        self.threat, self.eps = threat, threat.eps
        self.soft_labels: jax.Array | None = None
        self.augment: Callable[[jax.Array], jax.Array] = jnp.asarray
        self.logged: dict[str, jax.Array] = {}
        self._passes, self._key = Passes(model, all_passes_move_statistics), key
        self._smoothing = label_smoothing, smoothing_form
        self.enter("")

    @property
    def targets(self) -> jax.Array:
        """The labels as `[batch, classes]` weights, before any label smoothing."""
        if self.soft_labels is not None:
            return self.soft_labels
        return jax.nn.one_hot(self.labels, self.num_classes, dtype=self.clean.dtype)

    def log(self, name: str, value: Any) -> None:
        """Records the epoch's mean of `value` in metrics.jsonl, TensorBoard and the curves."""
        if self._passes.is_nested:
            raise InputError(
                f"step.log({name!r}) is inside a JAX loop or transformation. Return the value from "
                "it, and log it outside."
            )
        if name in self.logged or not isinstance(name, str):
            raise InputError(f"step.log needs a name that is used once a step, not {name!r}.")
        self.logged[name] = jax.lax.stop_gradient(jnp.mean(jnp.asarray(value, float)))

    # Randomness depends on the seed, the epoch, the example and the part that asks: not on
    # devices, the order of the batch, restarts, or what other parts draw.

    def uniform(self, shape: tuple[int, ...] = (), fixed: bool = False) -> jax.Array:
        """Fresh draws on [0, 1), `shape` of them for each example.

        `fixed` draws are the same in every epoch.
        """
        epoch = 0 if fixed else self.clock.epoch + 1
        keys = randomness.example_keys(jax.random.fold_in(self._next_key(), epoch), self.indices)
        return randomness.drawing(keys)(shape)

    def example_keys(self, name: str) -> jax.Array:
        """A JAX key for each example, which changes with the epoch and with `name`."""
        key = jax.random.fold_in(randomness.stream(self._key, name), self.clock.epoch)
        return randomness.example_keys(key, self.indices)

    def noise(self, fixed: bool = False) -> jax.Array:
        """Fresh uniform noise on [-1, 1), in the shape of the images."""
        return 2 * self.uniform(self.clean.shape[1:], fixed) - 1

    def batch_uniform(self, shape: tuple[int, ...] = ()) -> jax.Array:
        """Fresh draws on [0, 1) that the whole batch shares."""
        return jax.random.uniform(jax.random.fold_in(self._next_key(), self.clock.step), shape)

    # The model.

    def logits(self, images: jax.Array, train: bool = True, precise: bool = False) -> jax.Array:
        """The logits at `images`; with `train=False`, from the running statistics.

        A `precise` pass runs in float32 even when training is in bfloat16. Use it for differences
        between nearby points, which bfloat16's two or three digits would drown.
        """
        return self._pass(images, train, precise).logits

    def cross_entropy(self, logits: jax.Array, labels: jax.Array | None = None) -> jax.Array:
        """Each example's cross-entropy, with the method's label smoothing.

        Give `labels` only for images that are not the batch's, and that all devices share.
        """
        (share, form), classes = self._smoothing, logits.shape[-1]
        true = self.targets if labels is None else jax.nn.one_hot(labels, classes)
        true = true.astype(logits.dtype)
        rest = jnp.ones_like(true) if form == "all" else 1 - true
        if form == "random":
            rest *= 1 - (
                self.uniform((classes,)) if labels is None else self.batch_uniform(true.shape)
            )
        targets = (1 - share) * true + share * rest / rest.sum(axis=-1, keepdims=True)
        return optax.softmax_cross_entropy(logits, targets)

    def gradient(
        self, images: jax.Array, objective: Callable[[jax.Array], jax.Array], train: bool = True
    ) -> jax.Array:
        """The gradient at `images` of `objective(logits)`, summed over the examples."""
        return self._pull_back(self._pass(images, train), objective)

    def input_gradient(self, images: jax.Array, train: bool = True) -> jax.Array:
        """The gradient of each example's own cross-entropy at `images`."""
        made = self._pass(images, train)
        if made.gradients:
            return made.gradients[0]
        gradient = self._pull_back(made, self.cross_entropy)
        if not self._passes.is_nested:
            made.gradients.append(gradient)
        return gradient

    def first_layer_change(self, delta: jax.Array) -> jax.Array:
        """What adding `delta` to the images adds to the first layer's output."""
        return self._passes.model.first_layer_change(delta)

    @property
    def mean_colour(self) -> jax.Array:
        """The pixel that the model's input normalisation turns into zeros."""
        return jnp.asarray(self._passes.model.mean_colour, self.clean.dtype)

    def frozen_logits(self, train: bool = True, precise: bool = False) -> LogitsFn:
        """The model as a plain function with constant weights, which caches nothing."""
        model = self._passes.model.with_params(jax.lax.stop_gradient(self.weights))
        return lambda images: model.logits(images, self._dropout_keys(images), train, precise)[0]

    @property
    def weights(self) -> Any:
        """The model's parameters. A loss can differentiate through them, and no other part."""
        params = self._passes.model.params
        return params if self._is_loss else jax.lax.stop_gradient(params)

    def weight_gradient(self) -> Any:
        """The gradient of the whole batch's training loss, for a weight perturbation to follow."""

        def loss(params: Any) -> jax.Array:
            trial = copy.copy(self)
            trial._passes, trial.logged = self._passes.with_params(params), {}
            return self.total_loss(trial)

        return jax.lax.pmean(jax.grad(loss)(self.weights), BATCH_AXIS)

    # Terms that span the batch.

    def batch_mean(self, values: jax.Array) -> jax.Array:
        """The mean over the examples of every device."""
        return jax.lax.pmean(values.mean(axis=0), BATCH_AXIS)

    def whole_batch(self, values: jax.Array) -> jax.Array:
        """The rows of every device, joined."""
        return jax.lax.all_gather(values, BATCH_AXIS, tiled=True)

    def own_rows(self, values: jax.Array) -> jax.Array:
        """This device's rows of an array that has one for each example of the whole batch."""
        count = len(self.labels)
        return jax.lax.dynamic_slice_in_dim(values, jax.lax.axis_index(BATCH_AXIS) * count, count)

    # For `Method` and the trainer.

    def enter(self, part: str, is_loss: bool = False) -> None:
        self._part, self._is_loss, self._draws = part, is_loss, 0

    def replace_batch(self, images: jax.Array, soft_labels: jax.Array | None) -> None:
        self.clean = jax.lax.stop_gradient(images)
        if soft_labels is not None:
            self.soft_labels = jax.lax.stop_gradient(soft_labels)
            self.labels = self.soft_labels.argmax(axis=1).astype(self.labels.dtype)

    def constant(self, images: jax.Array) -> jax.Array:
        """`images` without a gradient, sharing any pass that has been made at them."""
        if images is self.clean:
            return images
        constant = jax.lax.stop_gradient(images)
        self._passes.alias(constant, images)
        return constant

    def perturb_weights(self, change: Any) -> Any:
        """Adds a constant change, if there is one, to the weights of every later pass."""
        if change is None:
            return None
        change, params = jax.lax.stop_gradient(change), self._passes.model.params
        if jax.tree.map(jnp.shape, change) != jax.tree.map(jnp.shape, params):
            raise InputError("A weight perturbation must return arrays shaped as step.weights.")
        self._passes = self._passes.with_params(jax.tree.map(jnp.add, params, change))
        return change

    def statistics(self) -> Any:
        """The running statistics after this step, or None if no pass has moved them."""
        return self._passes.statistics

    def _next_key(self) -> jax.Array:
        self._draws += 1
        return randomness.stream(self._key, f"{self._part} {self._draws}")

    def _dropout_keys(self, images: jax.Array) -> jax.Array:
        """Every pass drops the same units, so that the attack meets the network it trains."""
        keys = self.example_keys("dropout")
        return keys[jnp.arange(len(images)) % len(keys)] if len(keys) != len(images) else keys

    def _pass(self, images: jax.Array, train: bool, precise: bool = False) -> Pass:
        return self._passes.at(images, self._dropout_keys(images), train, precise, self._is_loss)

    @staticmethod
    def _pull_back(made: Pass, objective: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return made.pull_back(jax.grad(lambda logits: objective(logits).sum())(made.logits))[0]
