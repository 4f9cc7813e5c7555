"""A study shows a run only if that run is what the study asks for today."""

import numpy as np
import pytest

from fgsm_jax import InputError, files
from fgsm_jax.studies import Study, cross, outcomes, study, sweeps, tables
from fgsm_jax.training import monitor
from tests import support
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("elsewhere")


def make_study(fields):
    return Study("", cross({"A": tiny(fields)}), seeds=(0,))


def read_group(definition):
    (group,) = outcomes.of_study(definition, files.absolute("runs"))
    return group


@pytest.mark.parametrize("order", [(True, False), (False, True)])
@pytest.mark.slow_after_first
def test_studies_that_differ_in_stopping_keep_their_own_runs(order, monkeypatch):
    studies = {
        stops: make_study({"train.epochs": 3, "monitor.stop_on_collapse": stops}) for stops in order
    }
    for definition in studies.values():
        accuracies = iter((0.5, 0.01, 0.01))
        scores = {"clean_accuracy": 0.8, "fgsm_accuracy": 0.6}
        monkeypatch.setattr(
            monitor.Monitor,
            "__call__",
            lambda *_, a=accuracies, s=scores: s | {"pgd_accuracy": next(a)},
        )
        sweeps.sweep(definition, files.absolute("runs"))
    stopped, complete = (read_group(studies[stops]).outcomes[0].results for stops in (True, False))
    assert (stopped["epochs"], complete["epochs"]) == (2, 3)
    assert stopped["weights_digest"] != complete["weights_digest"]


def test_a_run_on_a_file_that_has_changed_is_stale(tmp_path):
    arrays = support.digits_arrays()
    np.savez("set.npz", **arrays)
    definition = make_study({"data.name": "set.npz", "monitor.size": 0})
    sweeps.sweep(definition, files.absolute("runs"))
    assert read_group(definition).finished[0].is_verified
    for name in ("x_train", "x_test"):
        np.savez("set.npz", **arrays | {name: 255 - arrays[name]})
        table = tables.build([read_group(definition)])
        assert (table["seeds"], table["clean %"]) == (["1 (1 stale)"], [None])
    (tmp_path / "set.npz").unlink()
    assert "1 unverified" in tables.build([read_group(definition)])["seeds"][0]


def test_an_option_that_no_row_uses_is_refused():
    path = support.ROOT / "configs/studies/table5.py"
    with pytest.raises(InputError, match="no row of this study uses it"):
        study.load(path, {"train.muon_rate": "0.1"})
