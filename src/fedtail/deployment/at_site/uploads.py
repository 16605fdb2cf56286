"""What keeps a masked total of weighted models from being one site's model.

A site uploads each round's model under one set of weights only. In that set, at least three sites
must each have 1% of the largest weight, or half of their share of the samples.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from fedtail import files
from fedtail.errors import RefusalError
from fedtail.privacy.key_roster import FEWEST_SITES
from fedtail.rounds.statistics import Upload
from fedtail.sums.arguments import digest_of

_UPLOADS = "uploads.json"
#: A site counts in a total if it has this share of the largest weight,
_LEAST_OF_LARGEST = 0.01
#: or this share of the weight that its number of samples would give it.
_LEAST_OF_OWN = 0.5


def check_floor(weights: Mapping[str, float], sizes: Mapping[str, int]) -> None:
    """Refuse weights under which fewer than three sites count."""
    of_largest = _LEAST_OF_LARGEST * max(weights.values())
    per_sample = _LEAST_OF_OWN * sum(weights.values()) / sum(sizes.values())
    counting = [
        name
        for name, weight in weights.items()
        if weight > 0 and weight >= min(of_largest, per_sample * sizes[name])
    ]
    if len(counting) < FEWEST_SITES:
        raise RefusalError(
            f"a secure sum needs {FEWEST_SITES} sites with a weight of at least "
            f"{_LEAST_OF_LARGEST:.0%} of the largest, or of half their share of the samples"
        )


def record_upload(folder: Path, upload: Upload, weights: Mapping[str, float] | None) -> None:
    """Store a round's request, or refuse it if the round's model has left under another.

    Totals of the same models under different weights can be solved for each site's model. A run
    that resumes asks under the same weights again, and so learns nothing new.
    """
    path = folder / _UPLOADS
    by_round = json.loads(path.read_bytes()) if path.exists() else {}
    number = upload.round
    asked = files.digest([digest_of(upload), weights and sorted(weights.items())])[:32]
    if str(number) not in by_round:
        files.write_json(path, by_round | {str(number): asked})
        files.sync_folder(folder)
    elif by_round[str(number)] != asked:
        raise RefusalError(
            "it has uploaded this round's model under other weights or another layout"
        )
