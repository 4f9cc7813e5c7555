"""WideResNet-34-10, Mask-Fixed. Table 6 of the paper.

Published: 71.8% clean, 23.5% PGD-50-10, 21.0% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("wrn", "mask_fixed")
