"""PreActResNet-18, F+FGSM. Table 1 of the paper.

Published: 86.3% clean, 45.4% PGD-50-10, 41.0% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("fast")
