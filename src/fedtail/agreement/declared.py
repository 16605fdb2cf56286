"""What follows from options and a declared schema alone, without a look at any sample."""

from fedtail.config.declared import DeclaredSchema
from fedtail.config.schema import Data
from fedtail.data import declaring
from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.errors import FedtailError
from fedtail.models.frozen import feature_columns
from fedtail.models.joined_features import Encoders
from fedtail.models.network import Network
from fedtail.models.pretrained import build_encoder

#: A private model's second moments are a matrix of this side at most.
_MOST_PRIVATE_INPUTS = 4096


def form_in_training(form: Form, network: Network, options: Data | None = None) -> Form:
    """Return the form of the samples after any frozen backbone, and the encoders in `options`."""
    if form.needs_encoding:
        assert options is not None
        return Encoders.of(options, network).form_in_training(form)
    if network.pretrained is None or not network.frozen:
        return form
    _, width = build_encoder(network.pretrained, weights=False)
    return Form(
        "table",
        (width,),
        feature_columns(width),
        form.white,
        pixels=False,
        multi_label=form.multi_label,
    )


def declared_scaling(schema: DeclaredSchema, network: Network) -> Preprocessing:
    """Return a private run's preprocessing, which no sample has shaped."""
    form = form_in_training(declaring.form_of(schema), network)
    if form.kind != "table":
        raise FedtailError(
            "--epsilon works on tables, and on images under a frozen backbone, such as --model "
            "facebook/dinov2-small."
        )
    scaling = declaring.scaling_of(schema, form)
    if scaling.shape[0] > _MOST_PRIVATE_INPUTS:
        raise FedtailError(
            f"--epsilon takes up to {_MOST_PRIVATE_INPUTS:,} inputs, and the schema gives "
            f"{scaling.shape[0]:,}. Leave out some columns or categories."
        )
    return scaling
