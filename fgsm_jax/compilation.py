"""How programs are compiled: loops, and the cache on disk."""

import contextlib
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.extend
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from fgsm_jax import devices, files, hosts

Carry = TypeVar("Carry")

MAX_CACHE_BYTES = 2**30
_MAX_CACHED_CONSTANT_BYTES = 2**20
_MIN_COMPILE_TIME = "jax_persistent_cache_min_compile_time_secs"


def loops_well(function: Callable[..., Any], *args: Any) -> bool:
    """Whether `function` keeps its speed inside a compiled loop.

    Inside a loop on a CPU, XLA runs a convolution many times slower unless it has the forward
    layout. Our layers keep to that, but the gradients of a user's model do not.
    """
    forward = jax.lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))

    def convolves(jaxpr: Any) -> bool:
        found = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "conv_general_dilated")
        return any(eqn.params["dimension_numbers"] != forward for eqn in found) or any(
            map(convolves, jax.extend.core.subjaxprs(jaxpr))
        )

    return not devices.on_cpu() or not convolves(jax.make_jaxpr(function)(*args).jaxpr)


def repeat(body: Callable[[Carry], Carry], count: int, carry: Carry) -> Carry:
    """Applies `body` `count` times, as a compiled loop unless that would be slow."""
    if count == 1:
        return body(carry)
    unroll = not loops_well(body, carry)
    return jax.lax.scan(lambda value, _: (body(value), None), carry, length=count, unroll=unroll)[0]


def enable_cache() -> None:
    """Keeps compiled programs on disk between runs, unless the user has set up a cache.

    Only the first host writes to the cache. If it found a program there and another host did not,
    that host would wait for its share of XLA's autotuning. So several hosts keep no cache.
    """
    if hosts.count() > 1:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        return
    # A failed write to XLA's autotune cache ends the process, which a full disk must not do.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # The cache only saves time, so a full disk or a truncated entry is not worth a warning.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    directory = files.cache_folder() / "xla"
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compilation_cache.set_cache_dir(os.fspath(directory))
        jax.config.update(_MIN_COMPILE_TIME, 0.1)
        # JAX decides at its first compilation whether there is a cache.
        compilation_cache.reset_cache()
    if jax.config.values["jax_compilation_cache_dir"] == os.fspath(directory):
        # The directory may be read-only, and another process may be pruning it too.
        with contextlib.suppress(OSError):
            prune_cache(directory)


def prune_cache(directory: pathlib.Path) -> None:
    """Deletes truncated entries, which JAX never replaces, and the oldest past the size limit."""
    marker = directory / "last-pruned"
    last_pruned = marker.stat().st_mtime if marker.exists() else 0
    marker.touch()
    stats = {path: path.stat() for path in directory.glob("*-cache")}
    total_bytes = 0
    for path in sorted(stats, key=lambda path: -max(stats[path].st_atime, stats[path].st_mtime)):
        total_bytes += stats[path].st_size
        is_new = stats[path].st_mtime >= last_pruned
        if total_bytes > MAX_CACHE_BYTES or (is_new and not _is_readable(path)):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def skip_cache_if_large(constant_bytes: int) -> Iterator[None]:
    """Keeps a program out of the cache if it embeds its weights, which makes it single-use."""
    if constant_bytes <= _MAX_CACHED_CONSTANT_BYTES:
        yield
        return
    min_seconds = jax.config.values[_MIN_COMPILE_TIME]
    jax.config.update(_MIN_COMPILE_TIME, float("inf"))
    try:
        yield
    finally:
        jax.config.update(_MIN_COMPILE_TIME, min_seconds)


def _is_readable(entry: pathlib.Path) -> bool:
    content = entry.read_bytes()
    try:
        return bool(decompress_executable(content))
    except Exception:  # The error's type depends on the compression library that JAX found.
        return False
