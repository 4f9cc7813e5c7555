"""PreActResNet-18, Smooth. Table 3 of the paper.

Published: 74.9% clean, 47.0% PGD-50-10, 43.0% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("smooth")
