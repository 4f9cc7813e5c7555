"""PreActResNet-18, GradNorm. Table 4 of the paper.

Published: 82.3% clean, 45.9% PGD-50-10, 42.7% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("gradnorm")
