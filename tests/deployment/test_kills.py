"""`deploy local` with real processes, which end, fail and are killed."""

import shlex
from pathlib import Path
from signal import SIGKILL, SIGTERM

import psutil
import pytest
import torch
from programs import Programs, family, has_ended
from real_sites import PATIENCE, Watch, assert_same_weights, guide, signal_and_wait
from support import COMMAND, TESTS, blobs, blocks, flags, rows, run, wait_for, weights

import fedtail
from fedtail.data.example import invented_patients

pytest.importorskip("flwr")
pytestmark = pytest.mark.slow

COPY = Path("rehearsed/rehearsal/data")


def test_the_tutorial_s_rehearsal_has_the_simulator_s_weights_and_leaves_no_process_or_copy():
    invented_patients(1000).to_csv("patients.csv", index=False)
    Path("study.toml").write_text(blocks(TESTS.parent / "docs/tutorial.md", "toml")[0])
    with Programs() as programs:
        process = programs.start("local", *shlex.split(guide("tutorial.md", "local")))
        wait_for(lambda: Path("rehearsed/exchanges.csv").exists() or process.poll(), PATIENCE)
        processes = family(process)
        assert process.wait(PATIENCE) == 0, programs.said("local")
    assert len(processes) >= 6
    assert all(map(has_ended, processes))
    assert not COPY.exists()
    assert_same_weights(
        "rehearsed", fedtail.run("study.toml", secure=True, device="cpu", workers=1)
    )


def test_a_secure_rehearsal_on_four_sites_gives_the_plain_weights():
    options = {"clients": 4, "rounds": 3, "method": "crepa+ci"}
    arguments = ["deploy", "local", *flags(**options, epochs=1, out="rehearsed")]
    with Programs() as programs:
        process = programs.start("local", *COMMAND, *arguments)
        assert process.wait(PATIENCE) == 0, programs.said("local")
    plain = run(**options, runtime="general")
    torch.testing.assert_close(weights("rehearsed"), weights(plain.path), rtol=0, atol=1e-5)
    assert not list(Path("rehearsed/rehearsal/sites").glob("*/session"))


def test_a_rehearsal_that_is_killed_at_each_stage_resumes_to_the_simulator_s_model():
    counts = {"north": {"a": 60, "b": 9}, "south": {"a": 40, "b": 14}, "west": {"a": 30, "b": 8}}
    options = blobs(counts, spread=2) | {"method": "direct(features=32)"}
    arguments = ["deploy", "local", *flags(**options, out="rehearsed")]
    watch, cache = Watch(), Path("cache").resolve()
    with Programs(FEDTAIL_CACHE=str(cache), **watch.settings) as programs:

        def start():
            return programs.start("local", *COMMAND, *arguments)

        starting = psutil.Process(start().pid)
        wait_for(starting.children, PATIENCE)
        signal_and_wait(starting, SIGKILL)

        for place, number in [("scatter", SIGKILL), ("moments", SIGTERM), ("score", SIGKILL)]:
            watch.stop_at(place)
            with watch.stopped_site(process := start()):
                assert COPY.stat().st_mode & 0o077 == 0
                signal_and_wait(psutil.Process(process.pid), number)
            assert process.wait() == {SIGKILL: -SIGKILL, SIGTERM: 130}[number]
            assert COPY.exists() == (number == SIGKILL)
        assert f"{COPY} holds a copy of all rows" in programs.said("local")

        watch.stop_at("score")
        with watch.stopped_site(process := start()) as site:
            decoded = set(cache.rglob("*"))
            processes = family(process)
            signal_and_wait(site, SIGKILL)
        assert process.wait(PATIENCE) == 1
        assert "A site's process has ended" in programs.said("local")
        assert f"{COPY}, has been deleted" in programs.said("local")
        assert all(map(has_ended, processes))
        assert not COPY.exists()
        assert set(cache.rglob("*")) < decoded

        exchanges_before = len(rows("rehearsed/exchanges.csv"))
        assert start().wait(PATIENCE) == 0, programs.said("local")
    assert len(rows("rehearsed/exchanges.csv")) - exchanges_before <= 30
    watch.assert_no_mask_was_reused()
    assert_same_weights("rehearsed", run(**options, secure=True))
