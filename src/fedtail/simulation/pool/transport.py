"""How a process talks to its own workers: frames on a pipe, and large arrays in a mapped file.

This is the only place where pickles are written. They never outlive the run that made them.
"""

import io
import mmap
import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import torch

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


@dataclass(frozen=True)
class Common:
    """To a worker: what the tasks that follow have in common."""

    value: Any


@dataclass(frozen=True)
class Task:
    """To a worker: one task to do."""

    value: Any


@dataclass(frozen=True)
class Ready:
    """From a worker: it has rebuilt the service."""


@dataclass(frozen=True)
class Progress:
    """From a worker: an event of the task that it is doing."""

    event: Any


@dataclass(frozen=True)
class Done:
    """From a worker: its task's result."""

    result: Any


@dataclass(frozen=True)
class Failed:
    """From a worker: why it could not start, or could not do its task."""

    error: BaseException


Reply = Ready | Progress | Done | Failed


@dataclass(frozen=True)
class Shared:
    """A pickled value whose arrays are in a file."""

    pickled: bytes
    path: Path
    #: Where each array is in the file.
    spans: list[slice]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends tensors as NumPy arrays, which is far quicker and copies only a view's own values."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is torch.Tensor and value.is_sparse:
            return _sparse_tensor, (value._indices(), value._values(), value.shape)
        if type(value) is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16:
            return _tensor, (value.detach().numpy(),)
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.filename:
            # Data that streams from the cache is mapped again, and never copied.
            return np.load, (str(value.filename), "r")
        return super().reducer_override(value)


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def _sparse_tensor(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def dumps(value: object, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """Return the value as a pickle. With `buffers`, its arrays are put there instead."""
    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=None if buffers is None else buffers.append).dump(value)
    return stream.getvalue()


def send(pipe: IO[bytes], frame: bytes) -> None:
    """Write one frame, after its length."""
    pipe.write(_LENGTH.pack(len(frame)))
    pipe.write(frame)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Return the next frame. Raises EOFError when the other side has gone."""
    header = pipe.read(_LENGTH.size)
    if len(header) != _LENGTH.size:
        raise EOFError
    (length,) = _LENGTH.unpack(header)
    frame = pipe.read(length)
    if len(frame) != length:
        raise EOFError
    return frame


def share(value: object, path: Path) -> Shared:
    """Write a value's arrays to a file, so that all workers read one copy of them."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = dumps(value, buffers)
    spans = []
    with path.open("wb") as stream:
        for buffer in buffers:
            start = stream.tell()
            stream.write(buffer.raw())
            spans.append(slice(start, stream.tell()))
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
        stream.write(bytes(_ALIGNMENT))  # An empty file cannot be mapped.
    return Shared(pickled, path, spans)


def attach(shared: Shared) -> Any:
    """Return the value that `share` wrote, with its arrays mapped and not copied."""
    with shared.path.open("rb") as stream:
        mapped = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(shared.pickled, buffers=[mapped[span] for span in shared.spans])
