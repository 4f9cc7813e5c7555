"""The speedrun on the test set, plotted against training compute beside published recipes."""

import pathlib

from fgsm_jax.studies import Study, cross

RECIPE = str(pathlib.Path(__file__).parents[1] / "speedrun.py")


def get_study() -> Study:
    return Study("The speedrun", cross({"Our speedrun": RECIPE}), seeds=(0,), landmarks=True)
