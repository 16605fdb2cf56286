"""Whether guarantees hold, intervals cover, and risks are calibrated. See benchmarks/evidence.md.

python benchmarks/evidence STUDY [--tables FOLDER]
"""

import argparse
from pathlib import Path

import pandas as pd
from made_up_patients import areas, intervals, promises
from made_up_sites import new_sites
from reasons import reasons
from rows_and_histograms import agreement
from site_confounding import confounding, within
from thresholds import thresholds
from unseen_rows import covertype, risks

RESULTS = Path(__file__).resolve().parent.parent / "results"
SIMULATED = {"areas": areas, "intervals": intervals, "promises": promises, "thresholds": thresholds}
SIMULATED |= {"new-sites": new_sites, "confounding": confounding}
ON_TABLES = {"covertype": covertype, "risks": risks, "within": within, "reasons": reasons}
ON_TABLES |= {"agreement": agreement}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=[*SIMULATED, *ON_TABLES])
    parser.add_argument("--tables", type=Path, help="the folder of the pooling study's tables")
    given = parser.parse_args()
    if given.study in SIMULATED:
        rows = SIMULATED[given.study]()
    elif given.tables is None:
        parser.error(f"{given.study} needs --tables")
    else:
        rows = ON_TABLES[given.study](given.tables)
    pd.DataFrame(rows).round(6).to_csv(RESULTS / f"evidence-{given.study}.csv", index=False)


if __name__ == "__main__":
    main()
