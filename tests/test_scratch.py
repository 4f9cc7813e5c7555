import pathlib
import platform
import re
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from fgsm_jax import devices, scratch
from tests.support import ROOT


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_repeated_call_reuses_its_pages_inside_the_context_which_then_frees_them():
    # A new process, since a failed allocation in another test moves glibc to another arena.
    script = f"from {__name__} import check; check()"
    subprocess.run(["env", "JAX_PLATFORMS=cpu", sys.executable, "-c", script], cwd=ROOT, check=True)


def check():
    devices.prepare()
    column = jnp.ones((8000, 4))

    @jax.jit
    def program(x):
        # A loop's state cannot be fused away.
        return jax.lax.fori_loop(0, x[0, 0].astype(int), lambda _, y: y + 1, x @ x.T).sum()

    def fewest_faults():
        counts = []
        for _ in range(8):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            program(column).block_until_ready()
            counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        return min(counts)

    def resident_pages():
        return int(pathlib.Path("/proc/self/statm").read_text().split()[1])

    # Counted first, since the context may leave a hole in the heap that later calls reuse.
    outside = fewest_faults()
    with scratch.reused():
        inside, kept = fewest_faults(), resident_pages()
        mappings = pathlib.Path("/proc/self/smaps").read_text()
    assert 10 * inside < outside
    assert (kept - resident_pages()) * resource.getpagesize() > 8000 * 8000 * 4 / 2
    if pathlib.Path("/sys/kernel/mm/transparent_hugepage").exists():
        used = re.findall(r"^Rss: +(\d+) kB.*?^VmFlags:(.*?)$", mappings, re.DOTALL | re.MULTILINE)
        assert 1024 * sum(int(size) for size, flags in used if " hg" in flags) > 8000 * 8000 * 4 / 2
