"""The two kinds of Kubernetes Service, on loopback. Each asks a function for its endpoints."""

import contextlib
import socket
import struct
import threading

from tests.support.relay import Relay


class ClusterIp(Relay):
    """Gives each new connection to the newest endpoint, and leaves open ones where they are."""

    def __init__(self, endpoints):
        self._endpoints = endpoints
        super().__init__(None)

    def _dial(self):
        if not (endpoints := self._endpoints()):
            raise ConnectionRefusedError
        return socket.create_connection(endpoints[-1])


class Headless(contextlib.AbstractContextManager):
    """A DNS server that answers any name with the endpoints' addresses."""

    def __init__(self, endpoints, port):
        self._endpoints = endpoints
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self.address = f"dns://127.0.0.1:{self._socket.getsockname()[1]}/service.test.:{port}"
        threading.Thread(target=self._serve, daemon=True).start()

    def __exit__(self, *exception):
        self._socket.close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                query, peer = self._socket.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                wants_ipv4 = question[-4:-2] == b"\0\1"
                hosts = [host for host, _ in self._endpoints() if wants_ipv4]
                header = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
                record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)  # The question's name, type A.
                answers = b"".join(record + socket.inet_aton(host) for host in hosts)
                self._socket.sendto(header + question + answers, peer)
