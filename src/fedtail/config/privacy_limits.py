"""The options that real sites, masks and differential privacy do not cover.

Real sites refuse simulated partitions, `--split-file`, `--audit-every` and the method `pooled`,
which need all samples in one place. With `--folds`, each fold is a run of its own at the sites.

`--secure` refuses `--participation` below 1, `--test-client`, `--folds sites`, exclusions and
`--audit-every`, since each would show one site's statistics. At real sites it also refuses a
correction for one site (`@SITE`), which belongs in that site's own file.

`--epsilon` takes tables, and images under a frozen backbone, with up to 4,096 inputs and any number
of sites. It refuses `--folds`, `--select`, `--validation`, `--subgroup`, `--test-client`,
exclusions, free text, several labels and a site's `min_count`. `explain` does not work on its runs.
At real sites they have no AUROC, thresholds or calibration.
"""

from collections.abc import Mapping
from typing import Any

from fedtail.config.layers import flag
from fedtail.config.schema import Config
from fedtail.errors import CannotMaskError, FedtailError

#: Options that need all samples in one place.
SIMULATION_ONLY = (
    *("partition.clients", "partition.imbalance", "partition.local_imbalance", "partition.alpha"),
    *("partition.equal_sizes", "partition.classes_each"),
    *("data.split_file", "data.test_source", "data.validation_per_class", "data.server_per_class"),
    *("scoring.audit_every", "exclude.dropped_in"),
)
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
    "data.server_per_class": "the server would hold those samples as they are",
    "data.text": "a schema declares no free text",
    "data.label_separator": "it needs one class a sample",
    "data.subgroups": _MORE_RELEASES,
    "data.test_clients": "every site is in every release",
    "exclude.clients": "every site is in every release",
    "exclude.dropped_in": "every site is in every release",
}


def simulation_only(options: Mapping[str, Any]) -> list[str]:
    """Return the flags of those of the options that real sites cannot follow."""
    return [flag(key) for key in SIMULATION_ONLY if options.get(key) not in (None, "none")]


def check_no_mend_for_one_site(config: Config) -> None:
    """Refuse a masked deployment's correction for one site, which could label that site's share."""
    for mend in config.data.mends:
        if config.privacy.secure and mend.site is not None:
            raise CannotMaskError(
                f"Under masks, data.{mend.option} cannot be for {mend.site} alone, since that "
                f"could set its share of a total apart. Put it under `{mend.option}` in that "
                "site's own file."
            )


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
    if config.data.leaves_sites_out:
        raise CannotMaskError(
            f"--secure cannot go with --folds sites: it scores each site by itself, and "
            f"{_OTHER_SITES}."
        )
    if config.training.participation < 1:
        raise CannotMaskError(f"--secure cannot go with --participation below 1: {_OTHER_SITES}.")
