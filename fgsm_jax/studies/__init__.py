"""Studies: sets of runs, the sweeps that make them, and the tables and figures of their results."""

from fgsm_jax.studies.study import Row, Study, cross

__all__ = ["Row", "Study", "cross"]
