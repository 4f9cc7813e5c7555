"""Checks that the user's files behind a study's run are still those that it used."""

from typing import Literal

from ml_collections import ConfigDict

from fgsm_jax.data import sources
from fgsm_jax.data.dataset import Dataset
from fgsm_jax.errors import InputError, RunError
from fgsm_jax.experiment import held_out, record, stored, wiring
from fgsm_jax.experiment.record import Record
from fgsm_jax.experiment.results import Results


class InputChecker:
    """Keeps the last data set that it loaded, since a study's rows mostly share one."""

    def __init__(self) -> None:
        self._datasets: dict[str, Dataset] = {}

    def compare_inputs(
        self, run: Record, results: Results, config: ConfigDict
    ) -> Literal["same", "changed", "unverified"]:
        """Compares the data and initial weights. Files that cannot be read are `unverified`."""
        if config.data.name in sources.NAMES and not (config.data.extra or config.model.init_from):
            return "same"
        try:
            data = self._load_data(wiring.settled(config, run["data"]["suited"]), run)
            initial = stored.load(config.model.init_from) if config.model.init_from else None
        except (InputError, RunError):
            return "unverified"
        has_same_images = held_out.select(config, data).split.digest() == results["images_digest"]
        is_same = has_same_images and not record.diff_inputs(run, record.hash_inputs(data, initial))
        return "same" if is_same else "changed"

    def _load_data(self, config: ConfigDict, run: Record) -> Dataset:
        class_order = record.get_class_order(run)
        if (key := repr((config.data.to_dict(), class_order))) not in self._datasets:
            self._datasets = {key: wiring.load_data(config, class_names=class_order)}
        return self._datasets[key]
