"""PreActResNet-18, Mask + Str2. Table 5 of the paper.

Published: 82.4% clean, 47.3% PGD-50-10, 44.4% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("mask", "str2")
