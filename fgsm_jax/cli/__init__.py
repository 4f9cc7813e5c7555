"""The commands of `python -m fgsm_jax.main`, and their flags."""
