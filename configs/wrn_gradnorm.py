"""WideResNet-34-10, GradNorm. Table 6 of the paper.

Published: 82.6% clean, 49.2% PGD-50-10, 46.1% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "gradnorm")
