"""WideResNet-34-10, WeightNorm. Table 6 of the paper.

Published: 84.6% clean, 46.8% PGD-50-10, 44.8% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "weightnorm")
