"""What a device process prints, natively too. It goes through a pipe into bounded memory, so it can fill no disk.

What it prints during a case belongs to that case, and is searched whole for fallbacks and known errors. A case that
prints over 32 MiB of distinct lines cannot pass: it is `not-run`.
"""

import os
import select
import threading

from conformance.harness.boundary import END, MARGIN, OWN_FRAMES, both_ends, cleaned

#: Bytes of distinct lines that one case may print and still be searched whole.
SEARCHED = 32 << 20


class Output:
    def __init__(self) -> None:
        self._pipe, self.descriptor = os.pipe()  #: The descriptor is for the process, and its maker closes it.
        os.set_blocking(self._pipe, False)
        self._lock, self._open = threading.Lock(), True
        self._clear()
        threading.Thread(target=self._follow, daemon=True).start()

    def forget(self) -> None:
        with self._lock:
            self._drain()
            self._clear()

    def close(self) -> None:
        with self._lock:
            self._open = False

    def shown(self) -> str:
        """For the record: both ends, without the suite's own frames."""
        with self._lock:
            self._drain()
            head, tail = (part.decode(errors="replace") for part in (self._head, self._tail))
            is_whole = self._size == len(self._head) + len(self._tail)
        return OWN_FRAMES.sub("", cleaned(head + tail) if is_whole else both_ends(head, tail))

    def searchable(self) -> str:
        """Every distinct line, as it was written. It is for searching, and never to be shown."""
        with self._lock:
            self._drain()
            return b"".join([*self._lines, self._unfinished]).decode(errors="replace")

    def _clear(self) -> None:
        self._head = self._tail = self._unfinished = b""
        self._lines: dict[bytes, None] = {}
        self._size = self._distinct_size = 0
        #: Some lines were dropped, so finding nothing in the rest proves nothing.
        self.overflowed = False

    def _follow(self) -> None:
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        while self._open:
            poll.poll(1000)
            with self._lock:
                self._drain()
        os.close(self._pipe)

    def _drain(self) -> None:
        """Take in what the pipe holds now. One read empties it, and a process that never stops cannot keep us here."""
        try:
            data = os.read(self._pipe, 1 << 20) if self._open else b""
        except BlockingIOError:
            return
        self._open = bool(data)
        self._size += len(data)
        room = END + MARGIN - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-END - MARGIN :]
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > 1 << 20:
            lines.append(self._unfinished)
            self._unfinished = self._unfinished[-MARGIN:]
        for line in dict.fromkeys(lines):
            self._keep(line + b"\n")

    def _keep(self, line: bytes) -> None:
        if line not in self._lines:
            self._distinct_size += len(line)
            self.overflowed = self._distinct_size > SEARCHED
            if not self.overflowed:
                self._lines[line] = None
