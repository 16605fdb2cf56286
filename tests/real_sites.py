"""Deployments whose server and sites are the real commands, and ways to watch and kill them."""

import itertools
import os
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
from programs import has_ended
from sites import TABLE
from support import TESTS, blocks, wait_for, weights

from fedtail.deployment import wire
from fedtail.sums.masks import WORDS, Masked

PATIENCE = 600


def logged(folder):
    path = Path(folder, "deployment.log")
    return path.read_text(encoding="utf-8") if path.exists() else ""


def guide(page, step):
    """The first `sh` block on a page of the docs that has this command of `deploy`."""
    texts = blocks(TESTS.parent / "docs" / page, "sh")
    return next(text for text in texts if f"fedtail deploy {step}" in text)


def write_rows(name, path):
    TABLE[TABLE["site"] == name].drop(columns="site").to_csv(path, index=False)


def assert_same_weights(folder, expected):
    torch.testing.assert_close(weights(folder), weights(expected.path), rtol=0, atol=0)


def signal_and_wait(process, number):
    """Signal one process alone, and wait until it and all that it had started have ended."""
    everyone = [process, *process.children(recursive=True)]
    process.send_signal(number)
    wait_for(lambda: all(map(has_ended, everyone)), 60)


class Watch:
    """Watches the sites that are started with its `settings` in their environment."""

    def __init__(self, heartbeat_seconds=30):
        self._folder = Path("watched").resolve()
        self._folder.mkdir()
        modules = filter(None, [str(TESTS / "watched"), os.environ.get("PYTHONPATH")])
        self.settings = {
            "PYTHONPATH": os.pathsep.join(modules),
            "WATCH_FOLDER": str(self._folder),
            "WATCH_HEARTBEAT_SECONDS": str(heartbeat_seconds),
        }

    def stop_at(self, place):
        """Make the first site that answers this request, or "round N", stop before it sends."""
        (self._folder / f"stop at {place}").touch()

    @contextmanager
    def stopped_site(self, server):
        """Yield the process of the site that has stopped. It goes on after the block."""

        def marks():
            assert server.poll() is None, "the server has ended"
            return list(self._folder.glob("*.stopped"))

        (mark,) = wait_for(marks, PATIENCE)
        yield psutil.Process(int(mark.stem))
        mark.unlink()

    def masked_vectors(self):
        """Yield the site, the session's keys, the counter and the vector of each masked reply."""
        for path in self._folder.glob("*.reply"):
            message = wire.decode(wire.Message, path.with_suffix(".message").read_bytes())
            replies = wire.decode(wire.Response, path.read_bytes()).replies
            for (name, fields), reply in zip(message.requests, replies, strict=False):
                if name == Masked.name:
                    keys = frozenset(offer["key"] for offer in fields["offers"])
                    yield reply.site, keys, fields["counter"], reply.summed[WORDS].numpy()

    def assert_no_mask_was_reused(self):
        """A vector may be sent again, but only exactly as it was the first time."""
        first_sent, beginnings = {}, defaultdict(list)
        for site, keys, counter, vector in self.masked_vectors():
            if (site, keys, counter) in first_sent:
                assert np.array_equal(vector, first_sent[site, keys, counter])
            else:
                first_sent[site, keys, counter] = vector
                beginnings[site].append(vector[:64])
        assert len(beginnings) >= 3
        # Under one mask, two vectors would differ by the sums alone, which are small.
        for vectors in beginnings.values():
            for one, other in itertools.combinations(vectors, 2):
                length = min(len(one), len(other))
                are_close = np.abs(one[:length] - other[:length]) >> 48 == 0
                assert are_close.sum() < 3
