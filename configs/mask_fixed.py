"""PreActResNet-18, Mask-Fixed. Table 1 of the paper.

Published: 80.7% clean, 47.2% PGD-50-10, 43.0% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("mask_fixed")
