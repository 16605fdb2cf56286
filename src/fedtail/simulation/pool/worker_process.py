"""A worker process. It does its parent's tasks on one thread, and ends when the parent does."""

import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import IO

import torch

from fedtail.simulation.pool import transport


def main() -> None:
    # Keep the pipe to the parent for replies, and send whatever a part prints to standard error.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    frames: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, frames), daemon=True).start()
    torch.set_num_threads(1)

    def reply(kind: str, value: object) -> None:
        frame = transport.dumps((kind, value))
        try:
            transport.send(replies, frame)
        except OSError:
            os._exit(0)

    try:
        service = transport.attach(pickle.loads(frames.get()))
    except Exception as error:
        reply("error", RuntimeError(f"{type(error).__name__}: {error}"))
        os._exit(1)
    reply("done", None)
    common = None
    while True:
        kind, value = pickle.loads(frames.get())
        if kind == "common":
            common = value
            continue
        try:
            reply("done", service(common, value, lambda event: reply("event", event)))
        except Exception as error:
            reply("error", _portable(error))


def _listen(pipe: IO[bytes], frames: SimpleQueue[bytes]) -> None:
    """The pipe closes however the parent ends, even by SIGKILL, and then so does this process."""
    with suppress(EOFError, OSError):
        while True:
            frames.put(transport.receive(pipe))
    os._exit(0)


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, in a form that the parent can rebuild."""
    trace = "In a worker process:\n" + "".join(traceback.format_exception(error))
    try:
        pickle.loads(transport.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(trace)
    return error
