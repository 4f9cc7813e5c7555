"""PreActResNet-18, Str2. Table 3 of the paper.

Published: 83.1% clean, 47.2% PGD-50-10, 44.4% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("str2")
