"""Whether a run's model reads the classes' names, and what its user is told of that."""

from fedtail.config.schema import Config
from fedtail.data.described_classes import descriptions_of
from fedtail.errors import listing
from fedtail.methods.learner_part import FittingPart
from fedtail.methods.method import Method
from fedtail.models.class_names import NEEDS, ClassNames
from fedtail.models.image_text import reads_texts
from fedtail.models.joined_features import Encoders
from fedtail.models.network import Network
from fedtail.models.pretrained import Pretrained
from fedtail.models.text_encoder import TextModel
from fedtail.sums.learner import Model
from fedtail.sums.schema import Schema


def class_names_for(config: Config, network: Network, schema: Schema) -> ClassNames | None:
    """Return the classes' names with their encoder, unless the inputs have none that reads them."""
    form = schema.inputs
    if form.kind != "features" or form.multi_label or form.declared:
        return None
    encoder: Pretrained | TextModel | None = None
    if schema.form.texts:
        encoder = Encoders.of(config.data, network).text
    elif network.pretrained is not None and reads_texts(network.pretrained):
        encoder = network.pretrained
    if encoder is None:
        return None
    classes = schema.target.classes
    return ClassNames(encoder, tuple(classes), tuple(descriptions_of(classes, config.data)))


def described_only(model: Model) -> tuple[str, ...]:
    """Return the classes that a model predicts from their descriptions alone."""
    for name, marks in model.tensors.items():
        if name.endswith(".by_name_alone") and len(marks):
            pairs = zip(model.schema.target.classes, marks.tolist(), strict=True)
            return tuple(label for label, mark in pairs if mark)
    return ()


def warnings_of_names(config: Config, method: Method, model: Model) -> list[str]:
    """Return a warning of classes that only a description stands for, or of unread descriptions."""
    unsampled = described_only(model)
    if unsampled:
        return [
            "These classes have no training sample, and are predicted from their descriptions "
            f"alone, so their risks are not calibrated: {listing(unsampled)}."
        ]
    learners = [part.learner for part in method.parts.values() if isinstance(part, FittingPart)]
    has_reader = any(learner.reads_class_names for learner in learners)
    are_read = method.needing("class names") or (has_reader and model.schema.names is not None)
    if config.data.class_names is None or are_read:
        return []
    return [f"This run does not read the descriptions in --class-names. {NEEDS}"]
