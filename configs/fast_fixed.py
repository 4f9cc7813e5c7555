"""PreActResNet-18, F+FGSM, fixed noise. Section 3.1 of the paper.

Published: 45.2% PGD-50-10.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("fast_fixed")
