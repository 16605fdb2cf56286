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
    """Rebuild the service from the first frame, then do tasks until the parent has gone."""
    # Keep the pipe to the parent for replies, and send whatever a part prints to standard error.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    frames: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, frames), daemon=True).start()
    torch.set_num_threads(1)

    def reply(message: transport.Reply) -> None:
        frame = transport.dumps(message)
        try:
            transport.send(replies, frame)
        except OSError:
            os._exit(0)

    def emit(event: object) -> None:
        reply(transport.Progress(event))

    try:
        service = transport.attach(pickle.loads(frames.get()))
    except Exception as error:
        reply(transport.Failed(RuntimeError(f"{type(error).__name__}: {error}")))
        os._exit(1)
    reply(transport.Ready())
    common = None
    while True:
        message: transport.Common | transport.Task = pickle.loads(frames.get())
        if isinstance(message, transport.Common):
            common = message.value
            continue
        try:
            reply(transport.Done(service(common, message.value, emit)))
        except Exception as error:
            reply(transport.Failed(_portable(error)))


def _listen(pipe: IO[bytes], frames: SimpleQueue[bytes]) -> None:
    """Queue the parent's frames, and end this process when the pipe closes.

    It closes however the parent ends, even by SIGKILL.
    """
    with suppress(EOFError, OSError):
        while True:
            frames.put(transport.receive(pipe))
    os._exit(0)


def _portable(error: Exception) -> Exception:
    """Return the error with its traceback as a note, in a form that the parent can rebuild."""
    trace = "In a worker process:\n" + "".join(traceback.format_exception(error))
    try:
        pickle.loads(transport.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(trace)
    return error
