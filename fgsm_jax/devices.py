"""Where work runs: the devices, the batch axis that spans them, and their precision."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fgsm_jax import console, hosts
from fgsm_jax.errors import InputError, RunError
from fgsm_jax.errors import describe as describe_error

BATCH_AXIS = "batch"
"""The name of the axis over which a batch is split, under `shard_map` or `pmap`."""

REHEARSAL = "FGSM_JAX_AS_ACCELERATOR"
"""Set to 1, this environment variable makes a CPU run the code that an accelerator would."""

SPLIT = PartitionSpec(BATCH_AXIS)
WHOLE = PartitionSpec()


def prepare() -> None:
    """Makes programs on a CPU start in the calling thread, where `scratch` can keep their memory.

    JAX reads this once, when it first uses a device. It has no effect on accelerators.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Simulated devices each block a thread of XLA's pool in a collective. With no thread to
    # spare, the last device may never get there.
    threads = 2 * jax.config.values["jax_num_cpu_devices"]
    if threads > max(os.cpu_count() or 1, 2):
        os.environ.setdefault("PJRT_NPROC", str(threads))


def mesh_of(devices: Sequence[Any] | None = None) -> Mesh:
    """A one-axis mesh, by default of every device of every host."""
    return Mesh(np.array(devices or jax.devices()), (BATCH_AXIS,))


def on_one_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as the only member of the batch axis, to be traced but not run."""
    mesh = jax.sharding.AbstractMesh((1,), (BATCH_AXIS,))
    return jax.shard_map(function, mesh=mesh, in_specs=WHOLE, out_specs=WHOLE, check_vma=False)


def place(tree: Any, mesh: Mesh, spec: PartitionSpec = WHOLE) -> Any:
    """Puts arrays that every host holds onto the mesh. A host copies only its own part."""
    sharding = NamedSharding(mesh, spec)

    def put(array: Any) -> jax.Array:
        array = np.asarray(array)
        return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part].copy())

    return jax.tree.map(put, tree)


def describe() -> str:
    """The back end and its devices, as the first line of a log gives them."""
    count = jax.device_count()
    text = f"{jax.default_backend()} backend, {count} device{'s' * (count > 1)}"
    if jax.default_backend() != "cpu":
        text += f" ({jax.devices()[0].device_kind})"
    elif not on_cpu():
        text += " (rehearsing the accelerator path)"
    return f"{text} on {hosts.count()} hosts" if hosts.count() > 1 else text


def announce() -> None:
    console.say(f"fgsm_jax on the {describe()}")


def check_platform() -> None:
    """Refuses the CPU when JAX_PLATFORMS puts an accelerator first. JAX alone would fall back."""
    wanted = (jax.config.values["jax_platforms"] or "cpu").partition(",")[0]
    try:
        cause = "none was found" if wanted != "cpu" == jax.default_backend() else None
    except (RuntimeError, AssertionError) as error:
        cause = describe_error(error)
    if cause:
        raise InputError(
            f"This job asks for a {wanted} device (JAX_PLATFORMS), and JAX cannot use one: "
            f"{cause}. Check the driver, and install the matching extra, such as '.[cuda]'."
        )


def on_cpu() -> bool:
    """Whether to take the code paths that suit a CPU."""
    return jax.default_backend() == "cpu" and os.environ.get(REHEARSAL) != "1"


def training_precision(device: Any) -> str:
    """bfloat16 where the hardware multiplies in it, and otherwise float32."""
    capability = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    has_bfloat16 = device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)
    is_rehearsing = device.platform == "cpu" and not on_cpu()
    return "bfloat16" if has_bfloat16 or is_rehearsing else "float32"


def search_precision() -> contextlib.AbstractContextManager[Any]:
    """The arithmetic of evaluation attacks: float32, with TF32 products on a GPU."""
    on_gpu = jax.default_backend() == "gpu"
    return jax.default_matmul_precision("tensorfloat32" if on_gpu else "highest")


@contextlib.contextmanager
def explaining_failures(batch_field: str) -> Iterator[None]:
    """Turns exhausted memory, and a lost host, into errors that say what to do."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if "RESOURCE_EXHAUSTED" in cause or "Out of memory" in cause:
            raise RunError(
                f"The device ran out of memory. Lower {batch_field}. ({cause})"
            ) from error
        if jax.process_count() > 1 and any(word in cause for word in ("Gloo", "NCCL", "UNAVAIL")):
            raise RunError(
                f"Lost contact with another host. Start the same command again to resume. ({cause})"
            ) from error
        raise
