"""PreActResNet-18, GradAlign. Table 4 of the paper.

Published: 81.2% clean, 47.6% PGD-50-10, 44.0% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("gradalign")
