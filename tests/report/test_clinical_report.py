"""A run's report, as a clinician reads it."""

import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from scipy.special import expit
from support import run

from fedtail.report.figures.drawing import COLUMN_WIDTH, Picture, styled
from fedtail.report.run_report import run_document
from fedtail.report.tables.table import Table
from fedtail.store.summary import read_summary

RESEARCH_WORDS = re.compile(
    r"\b(Many|Medium|Few|head|tail|imbalance|class mix"
    r"|[Ss]ettled|rounds|[Cc]lients?|[Rr]ecall|[Ss]ecure sums)\b"
)


def cohort(patients=1500, seed=0, level=-2.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.normal(size=patients), "dose": rng.normal(size=patients)})
    is_dead = rng.random(patients) < expit(level + 1.2 * table["age"])
    outcome = np.where(is_dead, "died", "lived")
    return table.assign(outcome=outcome, site=rng.choice([*"abc"], patients))


def contents(folder, for_paper=False):
    """The report, and its paragraphs, tables and figures by section."""
    document = run_document(folder, read_summary(folder), for_paper)
    with styled():
        by_section = {one.title: list(one.contents(figures=True)) for one in document.sections}
    return document, {title: items for title, items in by_section.items() if items}


def keyed(sections, kind):
    return {item.key: item for items in sections.values() for item in items if type(item) is kind}


def words_in(item):
    if isinstance(item, Table):
        return [item.title, *item.header, *item.notes, *(cell for row in item.rows for cell in row)]
    if isinstance(item, Picture):
        return [item.caption, *(text.get_text() for text in item.figure.findobj(Text))]
    return [item]


@pytest.fixture(scope="module")
def two_classes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedtail.api.training.write_report", lambda *_: None)
        options = {"label": "outcome", "client_column": "site", "method": "logistic"}
        result = run(data=cohort(), **options, out=tmp_path_factory.mktemp("clinical") / "run")
    return result, *contents(result.path)


def test_two_classes_get_a_paper_s_order_and_no_research_words(two_classes):
    _, document, sections = two_classes
    assert [title for title in sections if title != "Warnings"][:6] == [
        *("Data and patients", "Discrimination", "Calibration", "Clinical usefulness"),
        *("Subgroups and sites", "The model"),
    ]
    texts = [text for items in sections.values() for item in items for text in words_in(item)]
    assert RESEARCH_WORDS.findall(" ".join([document.finding, document.terms, *texts])) == []
    figures = keyed(sections, Picture)
    assert set(figures) == {"roc", "risk-distribution", "calibration", "decision-curve"}
    for picture in figures.values():
        assert "--" not in " ".join(words_in(picture))
        (axis,) = picture.figure.axes
        assert (axis.get_xscale(), axis.get_yscale()) == ("linear", "linear")
        assert picture.figure.get_figwidth() == COLUMN_WIDTH


def test_the_decision_curve_and_its_table_are_those_of_the_predictions(two_classes):
    result, document, sections = two_classes
    tested = pd.read_csv(result.path / "predictions.csv")
    is_case, risks = tested["label"] == "died", tested["p_died"]

    def benefit(percent):
        gains = np.where(is_case, 1, -percent / (100 - percent))
        return 100 * (gains * (risks >= percent / 100)).mean()

    model, of_all, _ = keyed(sections, Picture)["decision-curve"].figure.axes[0].lines
    assert model.get_ydata() == pytest.approx(list(map(benefit, model.get_xdata())), abs=0.5)
    assert of_all.get_ydata()[0] == pytest.approx(100 * is_case.mean())
    lines = keyed(sections, Table)["net-benefit"].rows
    assert [line[1] for line in lines] == ["5", "10", "20", "30", "50"]
    for _, threshold, _, _, stated, _ in lines:
        assert stated.main.value == pytest.approx(benefit(float(threshold)), abs=0.5)

    threshold = float(re.search(r"threshold of ([\d.]+)%", document.finding)[1]) / 100
    is_predicted = tested["prediction"] == "died"
    assert risks[~is_predicted].max() - 5e-4 < threshold < risks[is_predicted].min() + 5e-4
    two_by_two = keyed(sections, Table)["two-by-two"].rows
    assert two_by_two[0][1:3] == [str((is_predicted & own).sum()) for own in (is_case, ~is_case)]


def test_a_test_set_with_more_cases_shows_as_miscalibration():
    options = {"label": "outcome", "client_column": "site", "method": "logistic"}
    result = run(data=cohort(), test_data=cohort(seed=1, level=-0.8), **options)
    tested = pd.read_csv(result.path / "predictions.csv")
    ratio = (tested["label"] == "died").sum() / tested["p_died"].sum()
    found = result.summary["final"]["per_class"]["died"]["observed_over_expected"]
    assert found == pytest.approx(ratio, rel=1e-3)
    assert ratio > 1.7
    stated, adjusted, _ = (
        keyed(contents(result.path)[1], Picture)["calibration"].figure.axes[0].lines
    )
    gaps = [np.median(line.get_ydata() - line.get_xdata()) for line in (stated, adjusted)]
    assert gaps[0] > 10 > 4 > abs(gaps[1])


def test_many_classes_keep_their_figures_and_a_paper_gets_a_panel_for_each():
    folder = run(rounds=1).path
    quick, for_paper = (keyed(contents(folder, wanted)[1], Picture) for wanted in (False, True))
    assert {"recall-by-class", "confusion", "partition", "roc", "calibration-pooled"} <= set(quick)
    assert [axis.get_title("left") for axis in quick["decision-curve"].figure.axes] == [*"789"]
    assert len(for_paper["calibration"].figure.axes) == 10
