"""Write the tables of the README, the manual and benchmarks/*.md from benchmarks/results.

python benchmarks/tables.py [--check]
"""

import re
import sys

from pages import (
    backbone_tables,
    claims,
    cluster_tables,
    evidence_tables,
    headlines,
    label_studies,
    name_tables,
    papers,
    pooling_tables,
    privacy_studies,
    regression_tables,
    results,
    site_model_tables,
    teacher_tables,
    timings,
)
from pages.reading import ROOT

TABLES = results.TABLES | papers.TABLES | claims.TABLES | timings.TABLES
TABLES |= pooling_tables.TABLES | evidence_tables.TABLES | privacy_studies.TABLES
TABLES |= cluster_tables.TABLES | site_model_tables.TABLES | name_tables.TABLES
TABLES |= label_studies.TABLES | regression_tables.TABLES | headlines.TABLES
TABLES |= backbone_tables.TABLES | teacher_tables.TABLES


def main() -> None:
    for page in (ROOT / "README.md", ROOT / "docs/results.md", *ROOT.glob("benchmarks/*.md")):
        text = page.read_text(encoding="utf-8")
        fresh = re.sub(
            r"(?s)(<!-- table: (\S+) -->\n).*?(<!-- end -->)",
            lambda m: f"{m[1]}\n{TABLES[m[2]]()}\n{m[3]}",
            text,
        )
        if fresh != text:
            if "--check" in sys.argv:
                raise SystemExit(f"{page.name} is out of date. Run: python benchmarks/tables.py")
            page.write_text(fresh, encoding="utf-8")


if __name__ == "__main__":
    main()
