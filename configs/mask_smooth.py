"""PreActResNet-18, Mask + Smooth. Table 5 of the paper.

Published: 81.1% clean, 49.7% PGD-50-10, 46.1% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("mask", "smooth")
