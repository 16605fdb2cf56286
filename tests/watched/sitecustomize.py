"""Python runs this first in the programs that `real_sites.Watch` watches.

Each site stores every message with the reply that it sends, and stops where the test asks.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from fedtail.deployment.hosting import internals
from fedtail.deployment.hosting.grid_link import unwrapped

FOLDER = Path(os.environ["WATCH_FOLDER"])
internals.HEARTBEAT_SECONDS = float(os.environ["WATCH_HEARTBEAT_SECONDS"])


class WatchedConnection(internals.NodeConnection):
    def next_message(self):
        self.message = super().next_message()
        return self.message

    def send(self, reply):
        if reply.has_content() and reply.metadata.message_type == "query.work":
            content = unwrapped(self.message)
            path = FOLDER / f"{os.getpid()}-{time.monotonic_ns()}"
            path.with_suffix(".message").write_bytes(content)
            path.write_bytes(unwrapped(reply))
            path.rename(path.with_suffix(".reply"))
            stop_if_asked(content)
        super().send(reply)


def stop_if_asked(content):
    """Wait for the test, if this is the first site to answer the request that it named."""
    from fedtail import codec

    subject = codec.loads(content, "")["subject"]
    stopped = FOLDER / f"{os.getpid()}.stopped"
    for place in (subject["request"], f"round {subject['round']}"):
        with suppress(FileNotFoundError):
            (FOLDER / f"stop at {place}").rename(stopped)
    while stopped.exists():
        time.sleep(0.02)


internals.NodeConnection = WatchedConnection
