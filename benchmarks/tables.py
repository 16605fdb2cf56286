"""Write the docs' tables and figure from the files in benchmarks/results.

python benchmarks/tables.py [--check]
"""

import re
import sys

from pages import (
    claims,
    evidence_tables,
    figure,
    label_studies,
    papers,
    pooling_tables,
    privacy_studies,
    results,
    timings,
)
from pages.reading import ROOT

TABLES = results.TABLES | papers.TABLES | claims.TABLES | timings.TABLES
TABLES |= pooling_tables.TABLES | evidence_tables.TABLES | privacy_studies.TABLES
TABLES |= label_studies.TABLES


def main() -> None:
    def outdated(name: str) -> None:
        if "--check" in sys.argv:
            raise SystemExit(f"{name} is out of date. Run: python benchmarks/tables.py")

    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        fresh = re.sub(
            r"(?s)(<!-- table: (\S+) -->\n).*?(<!-- end -->)",
            lambda m: f"{m[1]}\n{TABLES[m[2]]()}\n{m[3]}",
            text,
        )
        if fresh != text:
            outdated(page.name)
            page.write_text(fresh, encoding="utf-8")
    if not figure.is_current():
        outdated(figure.PATH.name)
        figure.draw()


if __name__ == "__main__":
    main()
