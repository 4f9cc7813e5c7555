"""`Trainer`, and its one train step: a pure function, written against a named batch axis."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from fgsm_jax import arrays, devices, randomness
from fgsm_jax.devices import BATCH_AXIS, SPLIT, WHOLE
from fgsm_jax.errors import InputError
from fgsm_jax.methods.base import Method
from fgsm_jax.methods.step import Clock, Step
from fgsm_jax.models import convolution
from fgsm_jax.models.network import Classifier, Network, Variables
from fgsm_jax.parts import Stateful
from fgsm_jax.threat import Threat
from fgsm_jax.training import example_state, monitor


class Batch(NamedTuple):
    """Images (uint8, or floats in [0, 1]), classes, and positions in the training set."""

    images: Any
    labels: Any
    indices: Any


class TrainState(NamedTuple):
    """Everything that a step changes. All devices hold all of it but `per_example`."""

    step: Any
    seed: Any
    variables: Any
    optimizer: Any
    average: Any
    """The running average of `variables`, or None."""
    shared: Any
    per_example: Any


_RESERVED = ("epoch", "train_seconds", "collapsed", *monitor.METRICS)

STATE_SPECS = TrainState._make([WHOLE] * len(TrainState._fields))._replace(per_example=SPLIT)
"""How a `TrainState` lies on a mesh."""


@dataclasses.dataclass(frozen=True)
class _Bound:
    """A network and its weights, as methods see them."""

    network: Network
    variables: Variables

    def logits(
        self, images: jax.Array, keys: jax.Array, train: bool, precise: bool
    ) -> tuple[jax.Array, Any]:
        if precise and self.network.precision == "bfloat16":
            exact = _Bound(dataclasses.replace(self.network, precision="float32"), self.variables)
            with devices.search_precision():
                return exact.logits(images, keys, train, precise)
        if train:
            return self.network.train(self.variables, images, keys)
        return self.network.infer(self.variables, images), None

    def first_layer_change(self, delta: jax.Array) -> jax.Array:
        return self.network.first_layer_change(self.variables, delta)

    @property
    def params(self) -> Any:
        return self.variables["params"]

    @property
    def mean_colour(self) -> tuple[float, ...]:
        return self.network.mean

    def with_params(self, params: Any) -> "_Bound":
        return _Bound(self.network, {**self.variables, "params": params})

    def with_statistics(self, statistics: Any) -> "_Bound":
        return _Bound(self.network, {**self.variables, "batch_stats": statistics})


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """A network, a method and an optimiser, as a pure `init` and `step`.

    Attributes:
        learning_rate: The optimiser's schedule, for the log.
        extra_rows: How many examples of each batch come from the extra data.
        average_steps: The window of the weight average, or 0 to keep none.
    """

    network: Network
    method: Method
    optimizer: optax.GradientTransformation
    threat: Threat
    num_classes: int
    num_examples: int
    batch_size: int
    epochs: int
    learning_rate: optax.Schedule | None = None
    extra_rows: int = 0
    average_steps: float = 0

    @property
    def eps(self) -> float:
        return self.threat.eps

    @property
    def steps_per_epoch(self) -> int:
        return self.num_examples // self.batch_size

    def init(self, seed: int | jax.Array, variables: Variables | None = None) -> TrainState:
        """The state before the first step, with random weights unless `variables` are given."""
        if variables is None:
            variables = self.network.init(randomness.stream(jax.random.key(seed), "weights"))
        shared, per_example = {}, {}
        for name, part in self.method.parts().items():
            if isinstance(part, Stateful):
                state = jax.tree.map(
                    jnp.asarray, part.init(self.network.image_shape, self.num_classes)
                )
                if part.per_example:
                    per_example[name] = example_state.table(
                        state, self.num_examples, self.batch_size
                    )
                else:
                    shared[name] = state
        return TrainState(
            step=jnp.int32(0),
            seed=jnp.uint32(seed),
            variables=variables,
            optimizer=self.optimizer.init(variables["params"]),
            average=jax.tree.map(jnp.copy, variables) if self.average_steps else None,
            shared=shared,
            per_example=per_example,
        )

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        """Takes one step on this device's share of a batch, and returns the batch's loss.

        Call it under `jax.pmap(..., axis_name=BATCH_AXIS)`, or under `jax.shard_map` with
        `check_vma=False`, since the gradient is averaged here.
        """
        state, scalars = self.step_and_log(state, batch)
        return state, scalars["loss"]

    def step_and_log(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Any]]:
        """As `step`, but returns the loss among all that the step and its parts have logged."""
        states = {**state.shared, **example_state.read(state.per_example, batch.indices)}

        def objective(params: Any) -> tuple[jax.Array, Any]:
            step = self.open_step(
                state._replace(variables={**state.variables, "params": params}), batch
            )
            outcome = self.method.run(step, states)
            if taken := step.logged.keys() & {"loss", "learning_rate", *_RESERVED}:
                raise InputError(f"step.log cannot use the name {taken.pop()!r}, which is taken.")
            statistics = step.statistics() or state.variables["batch_stats"]
            return outcome.loss, (outcome, statistics, {"loss": outcome.loss, **step.logged})

        params = state.variables["params"]
        grads, ((_, states, change), statistics, scalars) = jax.grad(objective, has_aux=True)(
            params
        )
        # Our batch norm leaves the same statistics everywhere, but a user's own may not.
        scalars, grads, statistics = _mean_over_devices((scalars, grads, statistics))
        # The optimiser, and so weight decay, works at the weights that the losses saw.
        seen = params if change is None else optax.apply_updates(params, change)
        update = optax.with_extra_args_support(self.optimizer).update
        updates, optimizer = update(grads, state.optimizer, seen, value=scalars["loss"])
        if self.learning_rate is not None:
            scalars["learning_rate"] = self.learning_rate(state.step)
        statistics = jax.tree.map(
            lambda new, old: new.astype(old.dtype), statistics, state.variables["batch_stats"]
        )
        variables = {"params": optax.apply_updates(params, updates), "batch_stats": statistics}
        rows = {name: states[name] for name in state.per_example}
        return state._replace(
            step=state.step + 1,
            variables=variables,
            optimizer=optimizer,
            average=self._averaged(state, variables),
            shared={name: states[name] for name in state.shared},
            per_example=example_state.write(state.per_example, batch.indices, rows),
        ), scalars

    def open_step(self, state: TrainState, batch: Batch) -> Step:
        """Binds a batch and the weights: what the method's parts are given."""
        return Step(
            _Bound(self.network, state.variables),
            arrays.unit_pixels(jnp.asarray(batch.images)).astype(float),
            batch.labels,
            num_classes=self.num_classes,
            indices=batch.indices,
            threat=self.threat,
            key=jax.random.key(state.seed),
            clock=Clock(state.step, self.steps_per_epoch, self.epochs),
            label_smoothing=self.method.label_smoothing,
            smoothing_form=self.method.smoothing_form,
            all_passes_move_statistics=self.method.all_passes_move_statistics,
        )

    def batch_shapes(self, dtype: Any = jnp.uint8) -> Batch:
        numbers = jax.ShapeDtypeStruct((self.batch_size,), jnp.int32)
        images = jax.ShapeDtypeStruct((self.batch_size, *self.network.image_shape), dtype)
        return Batch(images, numbers, numbers)

    def trace(self) -> tuple[Any, list[str]]:
        """One whole step with plain convolutions, and the names of the scalars that it logs."""
        with convolution.direct(True):
            state = jax.eval_shape(self.init, 0)
            step = devices.on_one_device(self.step_and_log)
            traced, (_, scalars) = jax.make_jaxpr(step, return_shape=True)(
                state, self.batch_shapes()
            )
        return traced, list(scalars)

    def classifier(self, state: TrainState) -> Classifier:
        """The model to evaluate: the average of the weights, if one is kept."""
        return Classifier(self.network, state.average or state.variables)

    def _averaged(self, state: TrainState, variables: Variables) -> Any:
        if state.average is None:
            return None
        # A plain mean until the window fills, so that the random weights leave no trace.
        share = 1 / jnp.minimum(state.step + 1, max(self.average_steps, 1.0))
        average = optax.incremental_update(variables, state.average, share)
        # A counter has no mean.
        return jax.tree.map(
            lambda mean, new: mean if mean.dtype == new.dtype else new, average, variables
        )


def _mean_over_devices(tree: Any) -> Any:
    if devices.on_cpu() or jax.lax.axis_size(BATCH_AXIS) == 1:
        return jax.lax.pmean(tree, BATCH_AXIS)
    # As one vector it takes one collective, and the optimiser reads its slices in place.
    vector, unravel = ravel_pytree(tree)
    sums = unravel(jax.lax.psum(vector, BATCH_AXIS))
    return jax.tree.map(lambda leaf: leaf / jax.lax.axis_size(BATCH_AXIS), sums)
