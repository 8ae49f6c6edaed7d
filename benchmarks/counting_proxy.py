"""Counts the gRPC calls and the bytes that pass to and from a server on loopback."""

import contextlib
import socket
import subprocess
import sys
import threading

_PREFACE_BYTES, _FRAME_HEAD_BYTES, _HEADERS = 24, 9, 1


class CountingProxy:
    """Give a cluster `address` in place of the server's.

    It is a process of its own, because TensorFlow makes some calls without releasing the GIL.
    """

    def __init__(self, target: str) -> None:
        command = [sys.executable, __file__, target.rpartition(":")[2]]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.address = f"127.0.0.1:{self._process.stdout.readline().strip()}"

    def counts(self) -> list[int]:
        """Returns the calls and the bytes so far."""
        print(file=self._process.stdin, flush=True)
        return [int(count) for count in self._process.stdout.readline().split()]

    def close(self) -> None:
        self._process.communicate()


def _serve(port: int) -> None:
    listener, counts, lock = socket.create_server(("127.0.0.1", 0)), [0, 0], threading.Lock()

    def pump(source: socket.socket, sink: socket.socket, is_client: bool) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError), source.makefile("rb") as stream:
            sink.sendall(stream.read(_PREFACE_BYTES * is_client))
            while head := stream.read(_FRAME_HEAD_BYTES):
                frame = head + stream.read(int.from_bytes(head[:3], "big"))
                with lock:
                    counts[0] += is_client and head[3] == _HEADERS  # which starts each call
                    counts[1] += len(frame)
                sink.sendall(frame)
            sink.shutdown(socket.SHUT_WR)

    def accept() -> None:
        while True:
            client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for ends in ((client, server, True), (server, client, False)):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print(*counts, flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
