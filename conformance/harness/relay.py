"""What xdist starts in place of a worker's interpreter: it hands its streams to a fork of the nursery, and waits.

A fork has torch imported already, which saves each worker a second or two and most of its memory.
"""

import json
import os
import signal
import socket
import sys


def main() -> int:
    """The arguments are the nursery's socket, and then those for an interpreter, which end with `-c CODE`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The controller gets it too, and ends the workers.
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(sys.argv[1])
        socket.send_fds(line, [b" "], [0, 1, 2])
        request = {"code": sys.argv[-1], "variables": dict(os.environ), "folder": os.getcwd()}
        line.sendall(json.dumps(request).encode() + b"\n")
        news = line.makefile().read().split()
    return 0 if news[1:] == ["0"] else 1


if __name__ == "__main__":
    sys.exit(main())
