"""Plain FGSM on handwritten digits, with no download. It overfits catastrophically in seconds.

`make quickstart` runs it, and then runs it again with Str2 and Smooth, which prevent that.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    config = fgsm_jax.compose("digits", "fgsm")
    config.eps = "52/255"
    # At their own 8x8, the digits have too few pixels for a network to overfit to FGSM.
    config.data.image_size = 16
    config.model.width = 16
    config.model.blocks = (1, 1)
    config.train.epochs = 20
    config.train.batch_size = 32
    config.monitor.size = 128
    config.eval.suites = ("fgsm", "pgd-50-10", "apgd")
    config.eval.save_images = True
    return config
