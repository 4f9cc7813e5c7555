"""PreActResNet-18, FGSM. Table 2 (mask ratio 0) of the paper.

Published: 0.0% PGD-50-10.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("fgsm")
