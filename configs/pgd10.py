"""PreActResNet-18, PGD-10. Tables 1, 3 and 4 of the paper.

Published: 82.6% clean, 51.9% PGD-50-10, 48.2% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("pgd10")
