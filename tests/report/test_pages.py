"""Whole reports, opened in Chromium and compiled with LaTeX."""

import base64
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from support import blobs, command, compare, rows, run

from fedtail.report.formats.latex import latex
from fedtail.report.formats.page import write_report
from fedtail.report.tables.table import Table

AWKWARD = ["<script>alert(1)</script>", r"$\frac{$", "=SUM(A1)", "_病\x0b院", "[a]&%#~^--é|*"]


def pictures(page):
    return [base64.b64decode(text) for text in re.findall(r'svg\+xml;base64,([^"]+)"', page)]


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


def browse(path):
    """Open a page at desktop and phone widths, check that it is sound, and give its text."""
    from playwright.sync_api import sync_playwright

    where = program("chromium", "chromium-browser", "google-chrome")
    address, problems, requests = Path(path).resolve().as_uri(), [], []
    with sync_playwright() as driver:
        nowhere = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = driver.chromium.launch(executable_path=where, args=nowhere).new_page(offline=True)
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(own => own.open = true)")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        text = page.inner_text("main")
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [address]
    return text


def compiled(*files):
    """The text of a document that holds these tables."""
    body = "".join(rf"\input{{{file}}}\clearpage" for file in files)
    start = r"\documentclass{article}\usepackage{booktabs,longtable}\pdfpagewidth=40in"
    Path("all.tex").write_text(rf"{start}\begin{{document}}{body}\end{{document}}")
    arguments = [program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-1500:]
    return subprocess.check_output([program("pdftotext"), "-layout", "all.pdf", "-"], text=True)


@pytest.mark.slow
def test_awkward_names_stay_text_in_every_format(rendering):
    sites = {name: dict(zip(AWKWARD, (30, 20, 10, 10, 10), strict=True)) for name in AWKWARD}
    folder = run(**blobs(sites), method="crepa+influence").path
    code, out, errors = command("report", folder)
    assert code == 0, errors
    assert str(folder / "figures") in out

    page = (folder / "report.html").read_text(encoding="utf-8")
    texts = {text for svg in pictures(page) for text in ElementTree.fromstring(svg).itertext()}
    assert {r"$\frac{$", "=SUM(A1)", "_病 院"} <= texts
    drawn = {"curves", "partition", "recall-by-class", "confusion", "roc", "calibration", "traffic"}
    drawn |= {
        "crepa",
        "client-effects",
        "calibration-pooled",
        "risk-distribution",
        "decision-curve",
    }
    assert {path.name for path in (folder / "figures").iterdir()} == {
        f"{name}.{suffix}" for name in drawn for suffix in ("pdf", "png")
    }
    assert Image.open(folder / "figures/curves.png").width == 2160
    assert (folder / "figures/curves.pdf").read_bytes().startswith(b"%PDF")

    tables = [*folder.glob("*.csv"), *folder.glob("tables/*.csv")]
    cells = {cell for path in tables for row in rows(path) for cell in row.values()}
    assert "'=SUM(A1)" in cells
    assert not [cell for cell in cells if cell.startswith("=")]
    assert r"| \<script\>alert(1)\</script\> |" in (folder / "tables/classes.md").read_text("utf-8")
    shown = browse(folder / "report.html")
    assert all(name in shown for name in AWKWARD[:3])
    text = compiled(*folder.glob("tables/*.tex"))
    assert all(name in text for name in (*AWKWARD[:3], "[U+75C5] [U+9662]"))


def test_latex_takes_every_character_in_short_and_long_tables():
    letters = [chr(code) for code in (*range(0x250), 0x3B1, 0x416, 0x5D0, 0x2028, 0x1F600)]
    cells = [[letter * 2, "-1.5 ±0.2"] for letter in letters]
    for name, own in (("long", cells), ("short", cells[30:65])):
        table = Table(name, "".join(letters[:300]), ["[x]", "*"], own, ["50% of \\par"])
        Path(f"{name}.tex").write_text(latex(table, name), encoding="utf-8")
    text = compiled("long", "short")
    assert all(sign * 2 in text for sign in "#$%&{}\\<>|-,[*")
    assert "50% of \\par" in text


def test_latex_keeps_two_hyphens_apart_in_a_way_that_lualatex_respects():
    assert r"a-\kern0pt{}-b & 1 \\" in latex(Table("t", "T", ["x", "y"], [["a--b", "1"]]), "t")


@pytest.mark.slow
def test_a_report_of_100_classes_and_1000_clients(rendering):
    labels = np.repeat(np.arange(100), 60)
    inputs = np.random.default_rng(0).normal(size=(6000, 4)) + labels[:, None]
    options = {"clients": 1000, "alpha": "iid", "imbalance": 5, "model": "linear", "rounds": 3}
    folder = run(data=(inputs, labels), method="crepa+influence", **options).path
    write_report(folder)
    text = browse(folder / "report.html")
    assert "The top and bottom of 1,000 clients" in text
    assert (folder / "report.html").stat().st_size < 2e6


@pytest.mark.slow
def test_a_comparison_leads_with_its_finding_and_shows_what_failed(reports, rendering):
    methods = ["fedavg", "logit-adjust", "fedavg+random-drop"]
    result = compare(method=methods, rounds=3, lr=[0.3, 1e20])
    frame = result.to_frame().query("status == 'finished'")
    few = 100 * frame.groupby("method").few.mean()
    text = browse("c/report.html")
    lead = text.split("\n\n")[1]
    assert lead.startswith(f"{few.idxmax()} lr=0.3 has the highest recall of the rare classes")
    assert f"{few.max():.1f}%" in lead
    assert lead.endswith("6 of 12 runs did not finish.")
    assert len(re.findall(r"lr=1e\+20\t[01]\tdiverged\t.*Try a lower --lr", text)) == 6
    assert "Points above the same method without its intervention" in text
    first, second = (Path("c", path, "report.html").read_text("utf-8") for path in frame.path[:2])
    assert (len(pictures(first)), len(pictures(second))) == (10, 0)
    assert "this copy has no figures" in second


@pytest.mark.slow
def test_a_grid_has_an_overview_a_sweep_and_a_section_for_each_setting(rendering):
    frame = compare(alpha=[0.5, "iid"], seeds=1).to_frame()
    assert command("report", "c")[0] == 0
    assert rows("c/tables/overview-few.csv") == [
        {"Method": "fedavg"} | {str(r.alpha): f"{100 * r.few:.1f}" for r in frame.itertuples()}
    ]
    names = {path.stem for path in Path("c/figures").iterdir()}
    assert {"sweep-alpha", "1-alpha-0-5-curves", "2-alpha-iid-curves"} <= names


def test_runs_without_scores_still_have_reports(reports):
    (only,) = compare(lr=1e20, seeds=1, rounds=3).runs
    assert "No run has finished" in Path("c/report.html").read_text(encoding="utf-8")
    assert "status is “diverged”" in (only.path / "report.html").read_text(encoding="utf-8")
    assert command("report", only.path)[0] == command("report", "c")[0] == 0
