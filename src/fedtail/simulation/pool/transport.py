"""How a process talks to its own workers: frames on a pipe, and large arrays in a mapped file.

This is the only place where pickles are written. They never outlive the run that made them.
"""

import io
import mmap
import pickle
import struct
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import torch

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends tensors as NumPy arrays, which is far quicker and copies only a view's own values."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16:
            return _tensor, (value.detach().numpy(),)
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.filename:
            # Data that streams from the cache is mapped again, and never copied.
            return np.load, (str(value.filename), "r")
        return super().reducer_override(value)


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def dumps(value: object, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=None if buffers is None else buffers.append).dump(value)
    return stream.getvalue()


def send(pipe: IO[bytes], frame: bytes) -> None:
    pipe.write(_LENGTH.pack(len(frame)))
    pipe.write(frame)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """The next frame. Raises EOFError when the other side has gone."""
    header = pipe.read(_LENGTH.size)
    if len(header) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(frame := pipe.read(length)) == length:
            return frame
    raise EOFError


Shared = tuple[bytes, Path, list[tuple[int, int]]]


def share(value: object, path: Path) -> Shared:
    """Write a value's arrays to a file, so that all workers read one copy of them."""
    buffers: list[pickle.PickleBuffer] = []
    rest, spans = dumps(value, buffers), []
    with path.open("wb") as stream:
        for buffer in buffers:
            spans.append((stream.tell(), stream.write(buffer.raw())))
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
        stream.write(bytes(_ALIGNMENT))  # An empty file cannot be mapped.
    return rest, path, spans


def attach(shared: Shared) -> Any:
    """The value that `share` wrote, with its arrays mapped and not copied."""
    rest, path, spans = shared
    with path.open("rb") as stream:
        mapped = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(rest, buffers=[mapped[start : start + length] for start, length in spans])
