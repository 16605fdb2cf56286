"""Time frozen features side by side with release 2, on this machine's processor and one thread.

    mkdir old && git archive 6c302c9 src | tar -x -C old
    python benchmarks/feature_speed.py old/src --processor "AMD Zen 5" [--repeats 5]

Each source runs in a process of its own, with its default precision, and the two take turns on the
same invented samples. A time includes copying the loaded network, and leaves out the cache. The
rows go to benchmarks/results/feature-speed.csv, in place of any for the same processor.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedtail.config.schema import Model
from fedtail.data.dataset import Form
from fedtail.models import frozen, text_encoder
from fedtail.models.network import find_network

_RESULTS = Path(__file__).parent / "results/feature-speed.csv"
_SOURCE = Path(__file__).resolve().parent.parent / "src"
_CPU = torch.device("cpu")
_DINO, _SIGLIP = "facebook/dinov2-small", "google/siglip-base-patch16-224"
#: Each case's number of samples, its encoder, and the side of its images. Text has no side.
_CASES = {
    "DINOv2-small, 70 pixels": (512, _DINO, 70),
    "DINOv2-small, 224 pixels": (64, _DINO, 224),
    "SigLIP-base, 224 pixels": (64, _SIGLIP, 224),
    "MiniLM, 5 to 60 words": (1024, text_encoder.USUAL_TEXT_MODEL, None),
}
_WORDS = "the patient was seen today with fever and a dry cough but no pain in her chest"


@cache
def work_of(case: str) -> Callable[[], object]:
    """Return a function that computes a case's features, as the imported fedtail does it."""
    samples, name, side = _CASES[case]
    rng = np.random.default_rng(0)
    has_precisions = importlib.util.find_spec("fedtail.models.feature_precision") is not None
    usual = {"precision": "auto"} if has_precisions else {}
    if side is None:
        texts = [" ".join(rng.choice(_WORDS.split(), n)) for n in rng.integers(5, 61, samples)]
        encoder = text_encoder.find_text_model(name)
        text_encoder.embedded(encoder, texts[:1], _CPU, **usual)
        return partial(text_encoder.embedded, encoder, texts, _CPU, **usual)
    images = rng.integers(0, 256, (samples, side, side, 3), dtype=np.uint8)
    form = Form("image", images.shape[1:], pixels=True)
    backbone = find_network(Model(name=name, resolution=side), {}).pretrained
    frozen.backbone_features(images[:1], form, backbone, _CPU, None, **usual)
    return partial(frozen.backbone_features, images, form, backbone, _CPU, None, **usual)


def time_cases() -> None:
    """Print the CPU seconds of each case that standard input names."""
    torch.set_num_threads(1)
    for line in sys.stdin:
        work = work_of(line.strip())
        began = time.process_time()
        work()
        print(time.process_time() - began, flush=True)


def timer_for(source: Path) -> subprocess.Popen:
    """Return a process that runs `time_cases` with the fedtail in this folder."""
    return subprocess.Popen(
        [sys.executable, "-c", "import feature_speed; feature_speed.time_cases()"],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": str(source.resolve())},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def main() -> None:
    from fedtail.models.feature_precision import has_bfloat16  # Release 2 imports this file too.

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old_source", type=Path)
    parser.add_argument("--processor", required=True, help="its name in the table")
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    processor = {"processor": given.processor, "bfloat16": has_bfloat16(_CPU)}
    rows = []
    with timer_for(given.old_source) as old, timer_for(_SOURCE) as new:
        for case, (samples, _, _) in _CASES.items():
            for _ in range(given.repeats):
                row = processor | {"case": case, "samples": samples}
                for name, timer in (("release_2", old), ("present", new)):
                    print(case, file=timer.stdin, flush=True)
                    row[name] = round(float(timer.stdout.readline()), 3)
                rows.append(row)
                print(row, flush=True)
    table = pd.DataFrame(rows)
    if _RESULTS.exists():
        earlier = pd.read_csv(_RESULTS)
        table = pd.concat([earlier[earlier.processor != given.processor], table])
    table.to_csv(_RESULTS, index=False)


if __name__ == "__main__":
    main()
