"""PreActResNet-18, Str2 + Smooth. Table 5 of the paper.

Published: 82.1% clean, 49.8% PGD-50-10, 46.4% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("str2", "smooth")
