"""WideResNet-34-10, F+FGSM. Table 6 of the paper.

Published: 89.4% clean, 0.0% PGD-50-10, 0.0% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "fast")
