"""ELLE on PreActResNet-18, with its authors' 30 cyclic epochs.

Their loop applies each gradient twice, which the doubled rate here approximates. We could not
confirm a published figure.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    config = fgsm_jax.compose("elle", "short")
    config.method.clip = False
    config.train.learning_rate = 0.4
    return config
