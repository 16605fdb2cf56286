"""The versions of what fedtail stores, and the refusal of later ones."""

from fedtail.errors import FedtailError

#: The version of the run folder, the checkpoint and a site's file.
FORMAT = 1
#: The version of model files. Format 1 has no checksum, and histograms in place of curves.
MODEL_FORMAT = 2
#: The version of config files. In one of format 1, methods mean what they did in release 1.
CONFIG_FORMAT = 2
#: The options under which data and networks are taken as release 1 took them. What that release
#: stored lacks them, and means these values.
RELEASE_1_RULES = {"data.rules": 1, "model.rules": 1}


def check_format(found: object, what: object, newest: int = FORMAT) -> None:
    """Refuse something stored by a later release."""
    if found not in range(1, newest + 1):
        raise FedtailError(
            f"{what} has format {found!r}, and this fedtail reads format {newest}. "
            "Upgrade fedtail to open it."
        )
