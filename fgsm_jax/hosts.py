"""Several hosts: joining them, and what they must agree on."""

import os
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fgsm_jax import slurm
from fgsm_jax.errors import InputError

LOST_HOST_SECONDS = 60
"""How long a host may be silent before the others end the job."""


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Joins the other hosts of a job. With no arguments, JAX asks Slurm or Cloud TPU."""
    given = [value is not None for value in (coordinator, count, index)]
    if any(given) and not all(given):
        raise InputError("Give --coordinator, --num-processes and --process-id together.")
    if count is not None and index is not None and not 0 <= index < count:
        raise InputError(f"--process-id must be from 0 to {count - 1}, and is {index}.")
    # JAX's own service would swallow SIGTERM, which the trainer handles.
    jax.config.update("jax_enable_preemption_service", False)
    on_loopback = (coordinator or "").startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            local_device_ids=None if coordinator else slurm.select_local_gpus(os.environ),
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if on_loopback else None,
            heartbeat_timeout_seconds=LOST_HOST_SECONDS,
            shutdown_timeout_seconds=LOST_HOST_SECONDS,
        )
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"Found no cluster to join ({error}) Give --coordinator, --num-processes "
            "and --process-id."
        ) from error


def count() -> int:
    return jax.process_count()


def index() -> int:
    return jax.process_index()


def is_first() -> bool:
    """Whether this is the host that writes logs and results."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def gather(value: Any) -> np.ndarray:
    """Every host's value, stacked. Waits for all of them."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return np.asarray(multihost_utils.process_allgather(np.asarray(value)))


def wait_for_all() -> None:
    gather(os.getpid())
