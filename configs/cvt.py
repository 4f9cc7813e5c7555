"""CVT-7/4 with plain FGSM. Figure 3 of the paper, which publishes a curve and no figure."""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("cvt")
