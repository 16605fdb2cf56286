"""The zero-shot recall of the teacher in the study `cifar10-teachers`, on the clients' images.

    python benchmarks/teacher_alone.py [CIFAR10 CIFAR100]

The teacher never trains on those images. After the study, their logits are in the cache.
"""

import sys
from collections import defaultdict
from pathlib import Path

import pandas as pd
from accuracy.studies import CLIP2FL, Run, options

from fedtail.api.given_options import read_options
from fedtail.api.planning import one_spec
from fedtail.data.dataset import TRAIN
from fedtail.events import silent
from fedtail.runs.prepare import prepare, split_for


def main(cifar10: str = "cifar10", cifar100: str = "cifar100") -> None:
    places = defaultdict(str, cifar10=cifar10, cifar100=cifar100)
    keywords = options(Run("cifar10-teachers", CLIP2FL, 0), places)
    spec = one_spec(read_options(None, keywords), "run")
    split = split_for(spec)
    samples = prepare(spec, split, silent).simulator.holdings.samples
    is_trained = split.sides == TRAIN
    labels = samples.labels[is_trained]
    is_right = pd.Series(samples.teacher_logits[is_trained].argmax(axis=1) == labels)
    found = is_right.groupby(labels).agg(images="size", right="sum")
    found.insert(0, "class", split.dataset.classes)
    for group, members in split.census.groups.items():
        found.loc[members, "group"] = group
    found.to_csv(Path(__file__).parent / "results/cifar10-teacher-alone.csv", index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
