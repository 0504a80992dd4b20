"""A loopback TCP relay that can cut one process off, as a network partition does: in silence."""

import contextlib
import socket
import threading
import time

import psutil


class Relay:
    def __init__(self, target_port):
        self._target = "127.0.0.1", target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._cut_off = None
        self._cut_ports = set()
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, process):
        self._cut_off = process
        self._find_ports()

    def heal(self):
        self._cut_off, self._cut_ports = None, set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.heal()
        _close(*self._sockets)

    def _find_ports(self):
        if process := self._cut_off:
            with contextlib.suppress(psutil.Error):
                self._cut_ports |= {each.laddr.port for each in process.net_connections("tcp")}

    def _dial(self):
        return socket.create_connection(self._target)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, (_, port) = self._listener.accept()
                self._find_ports()
                try:
                    far = self._dial()
                except OSError:
                    near.close()
                    continue
                self._sockets += near, far
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=(*ends, port), daemon=True).start()

    def _pump(self, source, sink, port):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                data = source.recv(1 << 16)
                while self._cut_off and port in self._cut_ports:
                    time.sleep(0.02)
                if not data:
                    break
                sink.sendall(data)
        _close(source, sink)


def _close(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
