"""`with-direct` serves a weighted mean of the logits that its two halves give alone."""

import numpy as np
import pytest
import torch
from invented_samples import waves
from scipy.special import softmax
from sites import TABLE, DirectLink, consortium, serve
from support import PATIENTS, rows, run, weights

import fedtail
from fedtail import FedtailError

SMALL = "direct(features=16, forest=false)"
BOTH = "with-direct(features=16, forest=false, share=0.25)"


@pytest.mark.parametrize("trained", ["fedavg", "fedtail"])
@pytest.mark.usefixtures("uncorrected")
def test_its_logits_are_the_mean_of_the_two_models_fitted_apart(trained):
    data = {"data": TABLE, **PATIENTS}
    both = run(**data, method=f"{trained}+{BOTH}", rounds=3, eval_every=1)
    network = run(**data, method=trained, rounds=3, eval_every=1)
    joined = weights(both.path)
    for name, tensor in weights(network.path).items():
        torch.testing.assert_close(joined[name], tensor, rtol=0, atol=1e-6)

    alone = fedtail.run(**data, method=SMALL, out="alone")
    # The two fits draw their random units under different names.
    fixed = fedtail.load(alone.path)
    fixed._served.model.resize_buffers(companion_of(joined))
    fixed._served.model.load_state_dict(companion_of(joined))
    learned = np.log(fedtail.load(network.path).predict_proba(TABLE))
    expected = softmax(0.75 * learned + 0.25 * np.log(fixed.predict_proba(TABLE)), axis=1)
    np.testing.assert_allclose(fedtail.load(both.path).predict_proba(TABLE), expected, atol=1e-5)


def companion_of(tensors):
    names = [name for name in tensors if name.startswith("companion.")]
    return {name.removeprefix("companion."): tensors[name] for name in names}


@pytest.mark.slow
def test_the_saved_image_model_gives_the_scored_probabilities_and_so_does_onnx():
    inputs, labels = waves([60, 30, 20], (3, 12, 12))
    images = (80 * inputs + 128).clamp(0, 255).to(torch.uint8).numpy()
    options = {"clients": 3, "model": "compact", "rounds": 2, "set": {"model.widths": [4] * 4}}
    result = run(
        data=(images, labels.numpy()), method="fedtail+with-direct(features=64)", **options
    )
    assert result.summary["final"]["balanced"] > 0.8

    model = fedtail.load(result.path)
    tested = rows(result.path / "predictions.csv")
    found = model.predict_proba(images)[[int(row["sample"]) for row in tested]]
    stated = [[float(row[f"p_{name}"]) for name in model.classes] for row in tested]
    np.testing.assert_allclose(found, stated, atol=1e-4)
    pytest.importorskip("onnxruntime")
    model.export("m.onnx")  # It refuses a graph that differs from the model.


def test_the_class_mix_is_the_network_s_to_the_power_of_its_share():
    options = {"data": TABLE, **PATIENTS, "rounds": 1}
    plain = run(**options).summary["decision_mix"]
    joined = run(**options, method=BOTH).summary["decision_mix"]
    expected = np.array([*plain.values()]) ** 0.75
    np.testing.assert_allclose([*joined.values()], expected / expected.sum(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--secure",)])
def test_real_sites_give_the_simulator_s_model(flags):
    method = f"fedtail+{BOTH}"
    deployed = serve(DirectLink(consortium(method, "--rounds", "2", *flags)), timeout=60)
    simulated = run(data=TABLE, **PATIENTS, method=method, rounds=2, secure=bool(flags))
    torch.testing.assert_close(weights("out"), weights(simulated.path), rtol=0, atol=1e-4)
    assert deployed["confusion"] == simulated.summary["confusion"]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ("direct", "both fill the whole model slot"),
        ("fedper", "needs a shared head"),
        ("local", "needs a shared head"),
        ("fedetf", "serves one model for all"),
    ],
)
def test_it_is_refused_beside_personal_models(other, reason):
    with pytest.raises(FedtailError, match=reason):
        run(method=f"{other}+with-direct")
