"""WideResNet-34-10, Mask. Table 6 of the paper.

Published: 80.0% clean, 34.4% PGD-50-10, 31.6% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "mask")
