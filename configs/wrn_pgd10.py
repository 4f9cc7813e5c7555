"""WideResNet-34-10, PGD-10. Table 6 of the paper.

Published: 86.1% clean, 55.2% PGD-50-10, 52.2% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "pgd10")
