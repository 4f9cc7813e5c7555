"""N-AAER on PreActResNet-18, with its authors' 30 cyclic epochs.

Published, in the FastAT Benchmark's longer recipe: 77.67% clean, 47.38% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("nfgsm", "aaer", "short")
