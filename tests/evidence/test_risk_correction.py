"""A trained network's risks are corrected for overfitting, and its decisions are not."""

from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit, logit
from sites import DirectLink, consortium, serve
from sklearn.metrics import log_loss
from support import command, run

import fedtail
from fedtail.config.schema import Training
from fedtail.data.targets import MultiTarget, Target
from fedtail.report.tables.run_tables import decision_threshold
from fedtail.runs.risk_correction import early_round
from fedtail.runs.rounds import RoundRunner
from fedtail.scoring.calibration.recalibration import LabelledRisks, Recalibration
from fedtail.store import model_file
from fedtail.store.summary import read_summary


def cohort(rows, seed):
    """One marker and seven columns of noise, which a network learns by heart."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 8)), columns=list("abcdefgh"))
    is_ill = rng.random(rows) < expit(1.2 * table["a"] - 1.5)
    return table.assign(site=np.arange(rows) % 3, y=np.where(is_ill, "ill", "well"))


TRAINING, NEW = cohort(450, seed=0), cohort(4000, seed=1)
IS_ILL = (NEW["y"] == "ill").to_numpy()
OPTIONS = {"label": "y", "client_column": "site", "method": "fedtail", "workers": 1}
OPTIONS |= {"rounds": 20, "epochs": 4, "lr": 0.3, "eval_every": 20, "scoring.window": 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run, and the same one with no correction."""
    with chdir(tmp_path_factory.mktemp("corrected")):
        corrected = run(data=TRAINING, **OPTIONS).path.resolve()
        with mock.patch("fedtail.runs.rounds.fit_correction", return_value=None):
            return corrected, run(data=TRAINING, **OPTIONS).path.resolve()


def ill_risks(model):
    return model.predict_proba(NEW)[:, 0].astype(float)


def test_risks_hold_on_new_rows_where_the_network_s_own_are_worse_than_a_constant(runs):
    corrected, plain = (ill_risks(fedtail.load(folder)) for folder in runs)
    constant = np.full(len(NEW), IS_ILL.mean())
    assert log_loss(IS_ILL, corrected) < log_loss(IS_ILL, constant) < log_loss(IS_ILL, plain)
    assert corrected.mean() == pytest.approx(IS_ILL.mean(), rel=0.15)
    slope = read_summary(runs[0])["risk_correction"]["slope"]
    assert np.polyfit(logit(plain), logit(corrected), 1)[0] == pytest.approx(slope, abs=0.01)


@pytest.mark.parametrize("class_mix", [None, "balanced", "training", "client:1"])
def test_no_prediction_changes(runs, class_mix):
    corrected, plain = (fedtail.load(folder, class_mix=class_mix) for folder in runs)
    assert (corrected.predict(NEW) == plain.predict(NEW)).all()
    assert np.array_equal(ill_risks(corrected), ill_risks(plain)) == (class_mix == "balanced")
    recalls = [[n for n in model.notices if n.startswith("Recall")] for model in (corrected, plain)]
    assert recalls[0] == recalls[1]


def test_no_score_of_the_decisions_changes_and_no_byte_is_counted(runs):
    corrected, plain = map(read_summary, runs)
    for key in ("settled", "confusion"):
        assert corrected[key] == plain[key]
    assert corrected["bytes"]["down"] == plain["bytes"]["down"]
    for key in ("own_mix", "corrected"):
        assert corrected["final"][key] == plain["final"][key]


def test_the_run_s_files_and_its_stated_threshold_go_by_the_corrected_risks(runs):
    model, tested = fedtail.load(runs[0]), pd.read_csv(runs[0] / "predictions.csv")
    stated = model.predict_proba(TRAINING.iloc[tested["sample"]])[:, 0]
    assert tested["p_ill"].to_numpy() == pytest.approx(stated, abs=1e-4)
    summary = read_summary(runs[0])
    assert summary["final"]["per_class"]["ill"]["expected"] == pytest.approx(stated.sum(), rel=0.01)
    risks, is_flagged = ill_risks(model), model.predict(NEW) == "ill"
    assert risks[~is_flagged].max() < decision_threshold(summary) < risks[is_flagged].min()
    at_a_tenth = fedtail.load(runs[0], threshold={"ill": 0.1}).predict(NEW) == "ill"
    assert (at_a_tenth == (risks >= 0.1)).all()


def test_adapting_starts_from_the_corrected_risks(runs):
    model = fedtail.load(runs[0])
    adapted = ill_risks(model.adapt(NEW))
    terms = sm.add_constant(logit(ill_risks(model)))
    refitted = sm.GLM(IS_ILL, terms, sm.families.Binomial()).fit().predict(terms)
    assert adapted == pytest.approx(refitted, abs=0.01)


@pytest.mark.slow
def test_an_export_has_the_corrected_risks(runs):
    assert command("export", runs[0], "--out", "m.onnx")[0] == 0
    session = onnxruntime.InferenceSession("m.onnx")
    cells = {"numbers": NEW[list("abcdefgh")].to_numpy()}
    (exported,) = session.run(["probabilities"], cells)
    assert exported[:, 0] == pytest.approx(ill_risks(fedtail.load(runs[0])), abs=1e-4)


@pytest.mark.slow
def test_test_rows_masks_and_an_interruption_do_not_move_it(runs):
    expected = model_file.load(runs[0])[0].risk_correction
    sides = pd.read_csv(runs[0] / "split.csv")["side"].to_numpy()
    given = {"data": TRAINING[sides == "train"], "test_data": NEW[:200], "secure": True}
    next_round = RoundRunner._next_round

    def stopping(runner):
        if runner._loop.state.round == 12:
            runner._checkpoint()
            raise KeyboardInterrupt
        return next_round(runner)

    with mock.patch.object(RoundRunner, "_next_round", stopping), pytest.raises(KeyboardInterrupt):
        run(**given, **OPTIONS, out="stopped")
    resumed = run(**given, **OPTIONS, out="stopped")
    found = model_file.load(resumed.path)[0].risk_correction
    assert resumed.summary["resumed_from"] == 12
    assert (found.slope, *found.offsets) == pytest.approx(
        (expected.slope, *expected.offsets), abs=0.02
    )


def test_a_short_run_is_never_sharpened_and_expects_its_training_cases():
    result = run(data=TRAINING, **OPTIONS | {"method": "fedavg", "rounds": 2, "lr": 0.01})
    assert result.summary["risk_correction"]["slope"] == 1
    trained = TRAINING[pd.read_csv(result.path / "split.csv")["side"] == "train"]
    expected = fedtail.load(result).predict_proba(trained)[:, 0].sum()
    assert expected == pytest.approx((trained["y"] == "ill").sum(), abs=1.5)


@pytest.mark.slow
@pytest.mark.usefixtures("patient_clock")
@pytest.mark.parametrize("flag", ["--secure", "--no-secure"])
def test_real_sites_correct_the_risks_unless_that_would_show_their_class_counts(flag):
    found = serve(DirectLink(consortium("fedavg", "--rounds", "2", "--epochs", "20", flag)))
    is_withheld = flag == "--no-secure"
    assert ("training risk sums" not in found["sent"]) == is_withheld
    assert any("not corrected" in text for text in found["warnings"]) == is_withheld
    assert (model_file.load(Path("out"))[0].risk_correction is None) == is_withheld


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rounds": 100}, 25),
        ({"rounds": 40}, 20),
        ({"rounds": 12, "epochs": 5, "participation": 0.4}, 10),
    ],
)
def test_the_early_round_is_after_a_quarter_of_the_rounds_and_twenty_passes(options, expected):
    assert early_round(Training(lr=0.1, **options)) == expected


@pytest.mark.parametrize("multi_label", [False, True])
def test_derivatives_with_soft_labels_are_those_of_torch_s_loss(multi_label):
    generator = torch.Generator().manual_seed(0)
    logits, other = torch.randn(2, 30, 3, generator=generator, dtype=torch.float64)
    target = (MultiTarget if multi_label else Target)(["a", "b", "c"])
    shape, soft = ((30, 3) if multi_label else (30,)), target.probabilities(other)
    labels = torch.randint(-multi_label, 2, shape, generator=generator)

    def loss(change):
        moved = change[-1] * logits + change[:-1]
        if not multi_label:
            return torch.nn.functional.cross_entropy(moved, soft, reduction="sum")
        each = torch.nn.functional.binary_cross_entropy_with_logits(moved, soft, reduction="none")
        return each[labels >= 0].sum()

    at = torch.tensor([0.2, -0.1, 0.0, 0.7], dtype=torch.float64)
    rows = LabelledRisks(target, logits, labels, soft_labels=soft)
    found = rows.derivatives(Recalibration(offsets=at[:-1].tolist(), slope=0.7))
    torch.testing.assert_close(found.loss, loss(at))
    torch.testing.assert_close(found.gradient, torch.autograd.functional.jacobian(loss, at))
    torch.testing.assert_close(found.hessian, torch.autograd.functional.hessian(loss, at))
