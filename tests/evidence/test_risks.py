"""Probabilities are risks, decisions keep their aim, and thresholds are on the output's scale."""

import re
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from scipy.stats import norm
from sklearn.metrics import average_precision_score, log_loss, recall_score, roc_auc_score
from support import command, summary

import fedtail
from fedtail.data.targets import Target
from fedtail.direct.risk_calibration import derivatives, newton_step
from fedtail.scoring.evidence import ScoreEvidence, ranking_scores
from fedtail.store import model_file

SMALL = "direct(features=32)"
SHARES = {2: [0.95, 0.05], 3: [0.8, 0.15, 0.05]}
NAMES = {2: ["healthy", "rare"], 3: ["healthy", "other", "rare"]}


def patients(count, classes, seed):
    """Return patients whose diseases are hard to tell, so that few have a risk above a half."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, count, p=SHARES[classes])
    values = rng.standard_t(8, size=(count, 3)) + 1.2 * np.eye(3)[labels] * (labels > 0)[:, None]
    table = pd.DataFrame(values.round(3)).add_prefix("x")
    return table.assign(y=np.array(NAMES[classes])[labels], site=rng.choice(list("ABC"), count))


def opened(folder, **options):
    with warnings.catch_warnings(action="ignore"):
        return fedtail.load(folder, **options)


@pytest.fixture(scope="module", params=[2, 3])
def trained(request, tmp_path_factory):
    """A default run's folder, its test rows, and new patients."""
    folder, table = tmp_path_factory.mktemp("risks") / "run", patients(2500, request.param, 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedtail.api.training.write_report", lambda *_, **__: None)
        fedtail.run(data=table, label="y", client_column="site", method=SMALL, out=folder)
    tested = table.iloc[pd.read_csv(folder / "predictions.csv")["sample"]]
    return folder, tested, patients(6000, request.param, 1)


def test_default_probabilities_are_risks_and_the_decision_still_finds_the_rare_class(trained):
    folder, _, new = trained
    model = fedtail.load(folder)
    risks, cases = model.predict_proba(new), new["y"].value_counts()[model.classes]
    np.testing.assert_allclose(risks.sum(axis=0) / cases, 1, atol=0.2)
    constant = np.tile(cases / len(new), (len(new), 1))
    assert log_loss(new["y"], risks) < 0.92 * log_loss(new["y"], constant)
    lifts = risks / list(model.class_mix.values())
    assert model.predict(new).tolist() == np.array(model.classes)[lifts.argmax(axis=1)].tolist()
    assert (model.predict(new)[new["y"] == "rare"] == "rare").mean() > 0.5


def test_a_run_s_own_predictions_and_areas_come_from_the_risks(trained):
    folder, tested, _ = trained
    risks = fedtail.load(folder).predict_proba(tested)
    stored = pd.read_csv(folder / "predictions.csv")
    np.testing.assert_allclose(stored.filter(like="p_"), risks, atol=1e-5)
    final, is_case = summary(folder)["final"], tested["y"] == "rare"
    area = pytest.approx(roc_auc_score(is_case, risks[:, -1]), abs=5e-4)
    assert final["per_class"]["rare"]["auroc"] == area
    moved = fedtail.load(folder, class_mix="balanced").evaluate(tested)
    assert moved["per_class"]["rare"]["auroc"] == area
    if len(risks[0]) == 2:
        precision = pytest.approx(average_precision_score(is_case, risks[:, 1]), abs=2e-3)
        assert final["auprc"] == moved["auprc"] == precision


def test_calibration_changes_the_risks_and_no_prediction(trained):
    folder, _, new = trained
    plain, calibrated = fedtail.load(folder), fedtail.load(folder, calibrated=True)
    assert calibrated.predict(new).tolist() == plain.predict(new).tolist()
    assert 1e-4 < np.abs(calibrated.predict_proba(new) - plain.predict_proba(new)).max() < 0.3


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("mix", [None, "training", "balanced"])
def test_a_threshold_flags_the_same_patients_and_is_stated_as_the_output_is(
    trained, calibrated, mix
):
    folder, _, new = trained
    flagged = fedtail.load(folder, sensitivity="rare=0.8").predict(new) == "rare"
    model = opened(folder, sensitivity="rare=0.8", calibrated=calibrated, class_mix=mix)
    assert ((model.predict(new) == "rare") == flagged).all()
    scale, stated = re.search(
        r"its (?:risk|probability)(.*?) is ([\d.]+) or more", model.promises[0]
    ).groups()
    assert bool(scale) == (len(model.classes) == 3 and mix == "balanced")
    shown = (fedtail.load(folder) if scale else model).predict_proba(new)
    np.testing.assert_allclose(shown.sum(axis=1), 1, atol=1e-5)
    assert shown[~flagged, -1].max() <= float(stated) * 1.001
    assert shown[flagged, -1].min() >= float(stated) * 0.999


@pytest.mark.parametrize("mix", ["training", "balanced", "rare"])
def test_a_class_mix_moves_the_decision_and_states_each_recall(trained, mix):
    folder, tested, _ = trained
    if mix == "rare":
        mix = dict.fromkeys(fedtail.load(folder).classes, 4) | {"rare": 1}
    model = opened(folder, class_mix=mix)
    predicted = model.predict(tested)
    likeliest = np.array(model.classes)[model.predict_proba(tested).argmax(axis=1)]
    assert predicted.tolist() == likeliest.tolist()
    from_the_file = opened(shutil.copy(folder / "model.safetensors", "."), class_mix=mix)
    recalls = recall_score(tested["y"], predicted, average=None)
    for name, recall in zip(model.classes, recalls, strict=True):
        assert f"{name} {recall:.0%}" in model.notices[1]
        low, high = re.search(rf"{name} (\d+)%(?: to (\d+)%)?", from_the_file.notices[1]).groups()
        assert int(low) <= round(100 * recall) <= int(high or low)


def test_an_option_that_loses_a_class_says_so(trained):
    folder, tested, _ = trained
    mix = dict.fromkeys(fedtail.load(folder).classes, 100) | {"rare": 1}
    for options in ({"class_mix": mix}, {"sensitivity": "healthy=0.997"}):
        with pytest.warns(fedtail.FedtailWarning, match=r"almost never predicted.*rare \d%"):
            fedtail.load(folder, **options)
    tested.to_csv("t.csv", index=False)
    written = ",".join(f"{name}={share}" for name, share in mix.items())
    _, _, errors = command("predict", folder, "t.csv", "--class-mix", written)
    assert " ".join(errors.split()).count("almost never predicted") == 1


def test_the_model_file_has_five_held_out_patients_or_more_in_every_bin(trained):
    folder, tested, _ = trained
    risks = fedtail.load(folder).predict_proba(tested)
    for label, curve in enumerate(model_file.load(folder)[0].held_out.curves):
        reached = (risks[:, label, None] >= curve.thresholds).sum(axis=0)
        assert reached.tolist() == np.add(curve.found, curve.false_alarms).tolist()
        assert 5 <= np.diff(reached, prepend=0).min() <= np.diff(reached, prepend=0).max() < 15


@pytest.mark.parametrize("method", ["fedavg", "fedtail", "fedper", "direct(features=16)+local"])
def test_every_kind_of_method_states_risks_at_its_training_prevalence(method):
    table, new = patients(1200, 2, 0), patients(4000, 2, 1)
    is_personal = method not in ("fedavg", "fedtail")
    if is_personal:
        table = table[(table["site"] != "A") | (table["y"] == "rare") | (table.index % 3 == 0)]
        new = new[(new["y"] == "rare") | (new.index % 3 == 0)]
    options = {"rounds": 25, "model": "linear"} if "direct" not in method else {}
    result = fedtail.run(data=table, label="y", client_column="site", method=method, **options)
    model = fedtail.load(result, client="A" if is_personal else None)
    counts = result.summary["partition"]["counts"]
    healthy, rare = counts["A"] if is_personal else np.sum(list(counts.values()), axis=0)
    assert model.class_mix["rare"] == pytest.approx(rare / (healthy + rare))
    mean_risk = model.predict_proba(new)[:, 1].mean()
    assert mean_risk == pytest.approx((new["y"] == "rare").mean(), rel=0.45)


def test_the_calibration_s_derivatives_are_autograd_s():
    generator = torch.Generator().manual_seed(0)
    terms, directions, weights = (
        torch.rand(shape, generator=generator, dtype=torch.float64)
        for shape in ((9, 3, 2), (3, 2), (9,))
    )
    labels = torch.arange(9) % 3

    def loss(change):
        moved = terms @ (1 + change[:2]) + directions @ change[2:]
        return torch.nn.functional.cross_entropy(moved, labels, reduction="none") @ weights

    at = torch.zeros(4, dtype=torch.float64)
    found = derivatives(terms, terms.sum(dim=2).softmax(dim=1), labels, weights, directions)
    torch.testing.assert_close(found[0], torch.autograd.functional.jacobian(loss, at))
    torch.testing.assert_close(found[1:], torch.autograd.functional.hessian(loss, at))


def test_a_few_sure_mistakes_do_not_throw_the_calibration():
    """Two classes are told apart without doubt, but for 15 rows of the first."""
    labels = torch.tensor([0] * 1000 + [1] * 100)
    is_label = torch.eye(2, dtype=torch.float64)[labels]
    logits = 14 * (is_label - 1)
    logits[:15] = logits[-1]
    change, weights = torch.zeros(3, dtype=torch.float64), torch.ones(1100, dtype=torch.float64)
    losses = []
    for _ in range(4):
        moved = (1 + change[0]) * logits + change[1:]
        losses.append(torch.nn.functional.cross_entropy(moved, labels).item())
        sums = derivatives(
            logits[..., None], moved.softmax(dim=1), labels, weights, torch.eye(2).double()
        )
        change = newton_step(change, sums)
        assert change[1:].abs().max() < 2
    assert losses[2] < losses[1] < losses[0]


def test_a_term_that_only_harms_gets_no_weight_and_not_a_negative_one():
    # With the prior's pull of 4 the Hessian is [[10, 2], [2, 10]], so a free step gives 0.5 − 4.2.
    sums = torch.tensor([[0.0, 40.0], [6.0, 2.0], [2.0, 6.0]], dtype=torch.float64)
    change = newton_step(torch.zeros(2, dtype=torch.float64), sums, terms=2)
    assert change.tolist() == pytest.approx([0.1, -0.5])


def evidence_of(scores, is_case):
    labels, risks = is_case.astype(int), expit(scores)
    stated = np.stack([1 - risks, risks], axis=1)
    return ScoreEvidence.of(Target("ab"), labels, labels, stated, np.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0.0, 0.6, 1.5])
def test_intervals_out_of_fold_hold_the_folds_true_auroc(gap):
    """Each fold is scored by the difference of the others' class means."""
    rng, is_case, folds = np.random.default_rng(0), np.arange(200) < 30, np.arange(200) % 5
    by_group = {"many": [0], "medium": [], "few": [1]}
    covered = []
    for _ in range(400):
        values = rng.normal(size=(200, 4)) + gap * np.outer(is_case, [1, 0, 0, 0])
        scores, true_areas = np.empty(200), []
        for fold in range(5):
            means = [values[(folds != fold) & (is_case == side)].mean(axis=0) for side in (0, 1)]
            weight = means[1] - means[0]
            scores[folds == fold] = (values[folds == fold] - np.mean(means, axis=0)) @ weight
            true_areas.append(norm.cdf(gap * weight[0] / np.linalg.norm(weight) / 2**0.5))
        evidence = evidence_of(scores, is_case)
        found = ranking_scores(evidence, {"a": {}, "b": {}}, by_group, out_of_fold=True)
        low, high = found["per_class"]["b"]["intervals"]["auroc"]
        covered.append(low <= np.mean(true_areas) <= high)
    assert 0.92 < np.mean(covered) < 0.985
