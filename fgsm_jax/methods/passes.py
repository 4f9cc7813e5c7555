"""The passes of the model within one training step. Each is made once, however many parts ask."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.extend


class Model(Protocol):
    """The network with this step's weights."""

    @property
    def params(self) -> Any: ...

    @property
    def mean_colour(self) -> tuple[float, ...]: ...

    def logits(
        self, images: jax.Array, keys: jax.Array, train: bool, precise: bool
    ) -> tuple[jax.Array, Any]:
        """Logits, and the running statistics that this pass would leave."""

    def first_layer_change(self, delta: jax.Array) -> jax.Array: ...

    def with_params(self, params: Any) -> "Model": ...

    def with_statistics(self, statistics: Any) -> "Model": ...


class Pass(NamedTuple):
    images: jax.Array
    mode: tuple[bool, bool]
    logits: jax.Array
    pull_back: Callable[[jax.Array], tuple[jax.Array]]
    statistics: Any
    gradients: list[jax.Array]
    """The cross-entropy's input gradient, once it has been asked for."""


class Passes:
    """Remembers each pass by the array that it was made at.

    Attributes:
        statistics: The running statistics after this step, or None if no pass has moved them.
    """

    def __init__(self, model: Model, all_move_statistics: bool, statistics: Any = None) -> None:
        self.model, self.statistics = model, statistics
        self._all_move_statistics, self._has_trained = all_move_statistics, False
        self._made: list[Pass] = []
        self._aliases: list[tuple[jax.Array, jax.Array]] = []
        self._trace = jax.extend.core.get_opaque_trace_state()

    @property
    def is_nested(self) -> bool:
        """Whether a part is inside its own `scan` or `grad`, whose values cannot be kept."""
        return jax.extend.core.get_opaque_trace_state() != self._trace

    def with_params(self, params: Any) -> "Passes":
        """Passes at other weights, to which none of the earlier ones apply."""
        return Passes(self.model.with_params(params), self._all_move_statistics, self.statistics)

    def alias(self, constant: jax.Array, original: jax.Array) -> None:
        """Notes that two arrays hold the same images, and so share their passes."""
        self._aliases.append((constant, original))

    def at(
        self, images: jax.Array, keys: jax.Array, train: bool, precise: bool, for_loss: bool
    ) -> Pass:
        """Only a loss differentiates through the images. Its first pass moves the statistics."""
        same = [images]
        for constant, original in reversed(self._aliases):
            if same[-1] is constant:
                same.append(original)
        earlier = (old for old in self._made if any(old.images is array for array in same))
        made = next((old for old in earlier if old.mode == (train, precise)), None)
        is_new, model = made is None, self.model
        if made is None:
            point = images if for_loss or self.is_nested else jax.lax.stop_gradient(images)
            outputs = jax.vjp(lambda x: model.logits(x, keys, train, precise), point, has_aux=True)
            made = Pass(images, (train, precise), *outputs, [])
        if self.is_nested:
            return made
        if is_new:
            self._made.append(made)
        if train and self._all_move_statistics and is_new:
            self.statistics = made.statistics
            self.model = model.with_statistics(jax.lax.stop_gradient(made.statistics))
        elif train and for_loss and not (self._all_move_statistics or self._has_trained):
            self.statistics, self._has_trained = made.statistics, True
        return made
