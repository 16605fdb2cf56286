"""The tables of benchmarks/site_models.py."""

import pandas as pd

from pages.reading import RESULTS, markdown


def own() -> str:
    rows = [
        [
            row["table"],
            f"`{row['method']}`",
            row["sites"],
            f"{row['shared']:.4f}",
            *(f"{row[m]:+z.4f} ±{row[f'{m}_margin']:.4f}" for m in ("own", "class_mix")),
        ]
        for _, row in pd.read_csv(RESULTS / "site-models-own.csv").iterrows()
    ]
    header = ["Table", "Method", "Sites", "Shared model", "Own models"]
    return markdown([*header, "At the site's class mix"], rows, names=2)


def _spread(values: pd.Series) -> str:
    low, high = values.quantile([0.1, 0.9])
    return f"{values.mean():.2f} [{low:.2f}–{high:.2f}]"


def adapt() -> str:
    study = pd.read_csv(RESULTS / "site-models-adapt.csv")
    study["change"] = study["loss_after"] - study["loss_before"]
    shifted = study[study["shift"] == 3]
    unshifted = study[study["shift"] == 1].groupby("cases").mean()
    rows = [
        [
            cases,
            _spread(draws["odds_ratio"]),
            _spread(draws["ratio_after"]),
            f"{draws['change'].mean():+.4f}",
            f"{unshifted.loc[cases, 'odds_ratio']:.2f}",
            f"{unshifted.loc[cases, 'change']:+.4f}",
        ]
        for cases, draws in shifted.groupby("cases")
    ]
    header = ["Local cases", "Odds multiplied by", "O/E", "Change in log loss"]
    table = markdown([*header, "No shift: odds multiplied by", "Change in log loss"], rows, names=0)
    return (
        f"{table}\nBefore adapting, the shifted site's O/E is {shifted['ratio_before'].mean():.2f} "
        f"and its log loss {shifted['loss_before'].mean():.4f}.\n"
    )


TABLES = {f"site-models-{make.__name__}": make for make in (own, adapt)}
