"""WideResNet-34-10, GradAlign. Table 6 of the paper.

Published: 85.4% clean, 51.2% PGD-50-10, 46.8% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "gradalign")
