"""WideResNet-34-10, Str2. Table 6 of the paper.

Published: 85.1% clean, 47.0% PGD-50-10, 46.0% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "str2")
