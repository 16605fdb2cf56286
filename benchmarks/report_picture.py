"""Make docs/images/report.png, a picture of parts of the report of `fedtail example`.

Run `fedtail example`, and then `python benchmarks/report_picture.py fedtail-example/run`. It needs
Chromium.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image, ImageOps

from fedtail.report.document import Document, Section
from fedtail.report.formats.page import write_document
from fedtail.report.run_report import run_document
from fedtail.store.run_folder import REPORT
from fedtail.store.summary import read_summary

PICTURE = Path(__file__).parents[1] / "docs/images/report.png"
MARGIN = 24


def excerpt(run: Path) -> Document:
    """Return a run's report with only its main result, one table and one figure."""
    report = run_document(run, read_summary(run))
    items = {section.title: section.items for section in report.sections}
    auroc_table = items["Discrimination"][0]
    calibration_curves = next(item for item in items["Calibration"] if callable(item))
    sections = [
        Section("Discrimination", [auroc_table]),
        Section("Calibration", [calibration_curves]),
    ]
    note = "These are parts of the report on the example's invented patients at five hospitals."
    return replace(report, terms=note, sections=sections)


def screenshot(page: Path) -> Image.Image:
    """Return a page as Chromium draws it, without the white space around it."""
    path = page.with_suffix(".png")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--window-size=1000,2000", "--force-device-scale-factor=1.5", f"--screenshot={path}"]
    subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True)
    image = Image.open(path).convert("RGB")
    content = image.crop(ImageOps.invert(image).getbbox())
    return ImageOps.expand(content, MARGIN, "white")


def main(run: Path) -> None:
    """Write the picture of this run's report."""
    with tempfile.TemporaryDirectory() as folder:
        write_document(Path(folder), excerpt(run))
        picture = screenshot(Path(folder) / REPORT)
    PICTURE.parent.mkdir(exist_ok=True)
    picture.quantize().save(PICTURE, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
