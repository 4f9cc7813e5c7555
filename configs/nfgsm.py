"""N-FGSM on PreActResNet-18, with its authors' 30 cyclic epochs.

Published, in the FastAT Benchmark's longer recipe: 78.59% clean, 47.77% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("nfgsm", "short")
