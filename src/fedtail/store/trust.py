"""Whether to import the code that a model file names. A file alone must not be able to run any."""

import sys
from contextlib import suppress
from pathlib import Path

from fedtail.data.cache import entry
from fedtail.errors import FedtailError
from fedtail.models.network import is_reference
from fedtail.store.model_file import ModelMetadata


def remember(metadata: ModelMetadata) -> None:
    """Note that this user has trained with the model's code."""
    for reference in _references(metadata):
        with suppress(OSError):
            _mark(reference).touch()


def check(metadata: ModelMetadata, own_network: bool) -> None:
    """Refuse code that this user has not trained with. A part that is already imported is fine."""
    for reference in _references(metadata):
        if reference == _network_name(metadata):
            known = own_network
        else:
            module = reference.partition(":")[0]
            known = module in sys.modules
        if not (known or _mark(reference).exists()):
            raise FedtailError(
                f"This model is defined by {reference}, and loading it runs that code. If you "
                "trust it, add --trust-code, or trust_code=True in Python."
            )


def _references(metadata: ModelMetadata) -> list[str]:
    """Return the names of the code from outside fedtail that loading the model would import."""
    parts = (metadata.model_from, metadata.head_from, metadata.companion_from)
    return [name for name in (_network_name(metadata), *parts) if name and is_reference(name)]


def _network_name(metadata: ModelMetadata) -> str | None:
    return metadata.model.name if metadata.model and metadata.has_network_backbone else None


def _mark(reference: str) -> Path:
    """Return the file whose existence says that this user has trained with the code."""
    return entry(["trusted", reference], ".trusted")
