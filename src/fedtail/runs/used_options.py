"""Which of a run's options have a bearing on it. Only those are recorded, and name its folder."""

from typing import Any

from fedtail.config.options import is_about_rounds, section_of
from fedtail.config.schema import Config
from fedtail.methods.method import Method
from fedtail.models.catalogue import BUILT_IN, PERCEPTRONS

#: These concern the rounds of other runs: one to exclude clients by, or those of a comparison.
_ABOUT_OTHER_RUNS = ("exclude.dropped_in", "scoring.tail_level")


def used_options(config: Config, method: Method) -> dict[str, Any]:
    """Return the options that a run uses, by their dotted names. `option_in` reads them back."""
    return {key: value for key, value in config.flat().items() if is_used(key, config, method)}


def is_used(key: str, config: Config, method: Method) -> bool:
    """Return whether an option can change a run of this method."""
    if method.trains_in_rounds or key in _ABOUT_OTHER_RUNS:
        return True
    if is_about_rounds(key):
        return False
    if section_of(key) == "model" and builds_no_network(method):
        return key != "model.widths" and _model_shapes_the_data(config)
    return True


def builds_no_network(method: Method) -> bool:
    """Return whether a method fits a whole model of its own, with no rounds."""
    return not method.trains_in_rounds and bool(method.using("whole_model"))


def _model_shapes_the_data(config: Config) -> bool:
    """Return whether `--model` changes the samples, even where its network is never built.

    A pretrained backbone gives features, and a user's network sets the size of images. A
    convolutional network takes the images that a table lists, without the table's other columns.
    """
    name = config.model.name
    if name not in BUILT_IN:
        return True
    return name not in PERCEPTRONS and config.data.label is not None
