"""WideResNet-34-10, Str2 + Smooth. Section 4 of the paper.

Published: 50.4% PGD-50-10, 47.3% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "str2", "smooth")
