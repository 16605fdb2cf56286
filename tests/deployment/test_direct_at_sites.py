"""`direct` over the deployment protocol."""

from pathlib import Path

import pytest
import torch
from sites import TABLE, DirectLink, consortium, serve, withhold
from support import PATIENTS, command, rows, run, weights

from fedtail.api import deploy, rehearsal
from fedtail.config.layers import read_options
from fedtail.errors import RunStoppedError

pytestmark = pytest.mark.usefixtures("patient_clock")

SMALL = "direct(features=32)"


def assert_simulator_s_model(**options):
    expected = run(data=TABLE, method=SMALL, **PATIENTS, **options)
    torch.testing.assert_close(weights("out"), weights(expected.path), rtol=0, atol=0)


@pytest.mark.slow
def test_a_rehearsal_with_groups_gives_the_simulator_s_model_in_few_exchanges():
    options = {"group_column": "patient_id", "validation": 0.2}
    given = {"data": TABLE, "method": SMALL, "out": "out", "secure": False, **PATIENTS, **options}
    staged = rehearsal.stage(read_options(None, given), {}, lambda _: None)
    link = DirectLink(sorted(staged.folder.glob("rehearsal/sites/*.toml")))
    config = staged.folder / "rehearsal/app/fedtail_app/config.toml"
    deploy.run_server(config, staged.app.options, link, staged.folder)
    assert_simulator_s_model(**options)
    assert len(rows("out/exchanges.csv")) <= 70
    assert "cannot be fitted again here" in " ".join(command("explain", "out")[1].split())


@pytest.mark.slow
def test_every_site_is_needed_for_every_sum_and_the_run_then_resumes():
    files = consortium(SMALL)
    link = DirectLink(files)
    link.faults["south"] = lambda subject, work: "dead" if len(link.asked) > 20 else work()
    with pytest.raises(RunStoppedError, match="Missing: south"):
        serve(link, min_sites=1)
    serve(DirectLink(files))
    assert_simulator_s_model()


@pytest.mark.slow
@pytest.mark.parametrize("item", ["direct: split_counts", "direct: histograms"])
def test_one_site_that_forbids_an_item_keeps_it_at_every_site(item):
    files = consortium(SMALL)
    withhold(files[0], item)
    deployed = serve(DirectLink(files))
    assert "withholds" in deployed["warnings"][0]
    assert deployed["final"]["balanced"] > 0.8
    for log in Path("d/sites").glob("*/sent.csv"):
        assert item not in {row["item"] for row in rows(log)}
