"""WideResNet-34-10, Smooth. Table 6 of the paper.

Published: 75.2% clean, 46.9% PGD-50-10, 44.1% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "smooth")
