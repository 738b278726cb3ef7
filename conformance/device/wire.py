"""Messages over a socket. Tensors travel as raw bytes, never through /dev/shm, which a container keeps small."""

import io
import pickle
import socket
import struct
import sys
import time
from typing import Any

from backends.spec import dtype_name

#: Starts a message: the length of its pickle, and the number of its tensors. Their sizes, and then all those, follow.
SIZES = struct.Struct("QQ")
JOINED_UP_TO = 1 << 18


def rebuild(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    import torch

    if 0 in shape:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)


class Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(obj, torch.Tensor):
            return NotImplemented
        flat = obj.detach().contiguous().as_strided((obj.numel(),), (1,))
        data = pickle.PickleBuffer(flat.view(torch.uint8).numpy())
        return rebuild, (data, dtype_name(obj.dtype), tuple(obj.shape))


class Wire:
    """One end of a connection. Past the deadline it raises TimeoutError; once the peer is gone, ConnectionError."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.deadline: float | None = None

    def _arm(self) -> None:
        if self.deadline is not None:
            self.connection.settimeout(max(1e-3, self.deadline - time.monotonic()))

    def send(self, message: object) -> None:
        body = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        Pickler(body, 5, buffer_callback=buffers.append).dump(message)
        views = [buffer.raw() for buffer in buffers]
        sizes = struct.pack(f"{len(views)}Q", *(view.nbytes for view in views))
        head = memoryview(SIZES.pack(body.tell(), len(views)) + sizes + body.getvalue())
        parts = [head, *views]
        # Each write wakes the peer, which costs more than copying a small message together.
        if sum(part.nbytes for part in parts) <= JOINED_UP_TO:
            parts = [memoryview(b"".join(parts))]
        for part in filter(len, parts):
            self._arm()
            self.connection.sendall(part)

    def _fill(self, buffer: Any) -> Any:
        view = memoryview(buffer)
        while view:
            self._arm()
            count = self.connection.recv_into(view)
            if not count:
                raise ConnectionError("the peer is gone")
            view = view[count:]
        return buffer

    def receive(self) -> Any:
        length, count = SIZES.unpack(self._fill(bytearray(SIZES.size)))
        head = self._fill(bytearray(8 * count + length))
        buffers = []
        for size in struct.unpack_from(f"{count}Q", head):
            import numpy

            buffers.append(self._fill(numpy.empty(size, numpy.uint8)))
        return pickle.loads(memoryview(head)[8 * count :], buffers=buffers)
