"""A hospital's proxy on loopback, which can be slow, refuse, or drop its connections. It knows one server."""

import contextlib
import socket
import threading
import time

CHUNK = 2**14


class Relay:
    def __init__(self, port, bytes_per_second=None):
        self.port, self.rate = port, bytes_per_second
        self.refusals = 0
        """How many more connections it answers with a 503."""
        self.cuts = []
        """The totals of bytes at which it drops every connection."""
        self.moved = {"up": 0, "down": 0}
        self._free = dict.fromkeys(self.moved, 0.0)
        self._lock, self._open = threading.Lock(), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        ends, self._open = self._open, []
        _shut(*ends)

    def close(self):
        _shut(self._listener)
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[self._listener.accept()[0]], daemon=True).start()

    def _connect(self, client):
        with contextlib.suppress(OSError), client:
            client.recv(CHUNK)
            if self.refusals:
                self.refusals -= 1
                return client.sendall(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
            with socket.create_connection(("127.0.0.1", self.port)) as server:
                for end in client, server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open += [client, server]
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=self._carry, args=[client, server, "up"], daemon=True).start()
                self._carry(server, client, "down")

    def _carry(self, source, sink, way):
        with contextlib.suppress(OSError):
            while chunk := source.recv(CHUNK):
                with self._lock:
                    self.moved[way] += len(chunk)
                    if self.cuts and sum(self.moved.values()) >= self.cuts[0]:
                        del self.cuts[0]
                        self.cut()
                    if self.rate:  # a little credit makes up for a thread that wakes late
                        due = max(self._free[way], time.monotonic() - 0.05) + len(chunk) / self.rate
                        self._free[way] = due
                if self.rate:
                    time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(chunk)
        _shut(source, sink)


def _shut(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
