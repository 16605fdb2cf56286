"""The options that masks and differential privacy do not cover."""

from fedtail.config.layers import flag
from fedtail.config.schema import Config
from fedtail.errors import CannotMaskError, FedtailError

_OTHER_SITES = "totals over different sites give a site away by subtraction"
_NOT_SECURE = {
    "exclude.clients": _OTHER_SITES,
    "exclude.dropped_in": _OTHER_SITES,
    "data.test_clients": "the scores would be those sites' own",
    "scoring.audit_every": "the audit needs each client's own model",
}
_MORE_RELEASES = "each further fit or scoring would add to ε"
_NOT_PRIVATE = {
    "data.folds": _MORE_RELEASES,
    "data.validation": "nothing is tuned, so those samples would go unused",
    "data.validation_per_class": "nothing is tuned, so those samples would go unused",
    "data.text": "a schema declares no free text",
    "data.label_separator": "it needs one class a sample",
    "data.subgroups": _MORE_RELEASES,
    "data.test_clients": "every site is in every release",
    "exclude.clients": "every site is in every release",
    "exclude.dropped_in": "every site is in every release",
}


def check_privacy(config: Config) -> None:
    """Refuse the options that the run's privacy does not cover."""
    privacy, given = config.privacy, config.flat()
    if privacy.epsilon is not None:
        for key, reason in _NOT_PRIVATE.items():
            if given[key]:
                raise FedtailError(f"--epsilon cannot go with {flag(key)}: {reason}.")
    if not privacy.secure:
        return
    for key, reason in _NOT_SECURE.items():
        if given[key]:
            raise CannotMaskError(f"--secure cannot go with {flag(key)}: {reason}.")
    if config.training.participation < 1:
        raise CannotMaskError(f"--secure cannot go with --participation below 1: {_OTHER_SITES}.")
