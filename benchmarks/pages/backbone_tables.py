"""The tables of benchmarks/backbones.md, on adapters and on frozen features."""

import json

import pandas as pd

from fedtail.scoring.intervals import estimate
from pages.reading import RESULTS, markdown


def adapters() -> str:
    runs = pd.read_csv(RESULTS / "adapters-test.csv")
    runs["method"] = [json.loads(options).get("method", "fedtail") for options in runs.options]
    by_model = {key: some.set_index("seed") for key, some in runs.groupby(["model", "method"])}
    adapted = by_model["Adapters", "fedtail"]
    rows = []
    for (model, method), some in by_model.items():
        lead = ""
        if some is not adapted:
            gain = estimate((adapted.balanced - some.balanced).tolist())
            lead = f"{gain.mean:+z.1f} ±{gain.margin:.1f}"
        scores = f"{some.few.mean():.1f}", f"{some.balanced.mean():.1f}"
        rows.append([model, f"`{method}`", *scores, lead, len(some)])
    header = ["Backbone", "Method", "Few", "Balanced", "Lead of the adapters", "Seeds"]
    return markdown(header, rows, names=2)


def adapter_traffic() -> str:
    sent = pd.read_csv(RESULTS / "adapters-traffic.csv").set_index(["model", "secure"])
    rows = []
    for title, secure in (("Plain", False), ("Secure aggregation", True)):
        adapted, whole = (sent.loc[model, secure].sum() for model in ("Adapters", "Whole backbone"))
        rows.append([title, f"{adapted / 1e6:.1f}", f"{whole / 1e6:.1f}", f"{adapted / whole:.2%}"])
    return markdown(["", "Adapters, MB", "Whole backbone, MB", "Share"], rows)


def feature_speed() -> str:
    rows = []
    times = pd.read_csv(RESULTS / "feature-speed.csv")
    cases = times.groupby(["processor", "bfloat16", "case", "samples"], sort=False)
    for (processor, has_bfloat16, case, samples), some in cases:
        old = 1000 * some.release_2.median() / samples
        new = 1000 * some.present.median() / samples
        setting = [processor, "Yes" if has_bfloat16 else "No", case, samples]
        rows.append([*setting, f"{old:.1f}", f"{new:.1f}", f"{old / new:.2f}", len(some)])
    header = ["Processor", "bfloat16", "Encoder", "Samples", "Release 2, ms", "Now, ms"]
    return markdown([*header, "Speed-up", "Repeats"], rows, names=3)


def feature_precision() -> str:
    rows = []
    for study, runs in pd.read_csv(RESULTS / "feature-precision.csv").groupby("study"):
        change = estimate((runs.bfloat16 - runs.float32).tolist())
        balanced = f"{runs.float32.mean():.1f}", f"{change.mean:+z.2f} ±{change.margin:.2f}"
        risks = f"{runs.mean_gap.mean():.3f}", f"{runs.largest_gap.max():.3f}"
        rows.append([study, *balanced, f"{runs.changed_decisions.mean():.1f}", *risks, len(runs)])
    header = ["Data", "Balanced in float32", "Change in bfloat16", "Decisions changed, %"]
    return markdown([*header, "Mean change of a risk", "Largest", "Seeds"], rows)


TABLES = {
    "adapters": adapters,
    "adapter-traffic": adapter_traffic,
    "feature-speed": feature_speed,
    "feature-precision": feature_precision,
}
