"""Our candidate for the best single-step recipe: the speedrun's, at ResNet-18's size and longer.

It aims at the published record for one attack step, 50.75% under AutoAttack, and then at that of
a multi-step ResNet-18 without extra data, 52.48%. It is unconfirmed: it has not been run in full.
"""

import ml_collections

import fgsm_jax

FIELDS = {
    "model.width": 128,
    "method.step_ratio": 1.25,
    "method.project": False,
    "method.label_smoothing": 0.3,
    "train.epochs": 100,
    "train.batch_size": 256,
    "train.muon_rate": 0.035,
    "train.learning_rate": 0.4,
    "train.weight_decay": 1.25e-4,
}


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.override(fgsm_jax.compose("speedrun_net", "muon", "ema", "idbh"), FIELDS)
