"""Finds out, by connecting, which of a host's addresses its peers can reach."""

import contextlib
import secrets
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

_CONNECT_TIMEOUT_S = 3


def listen(on_loopback: bool = False, port: int = 0) -> socket.socket:
    """A server on every address of both families, and on any free port if none is given."""
    if on_loopback or not socket.has_dualstack_ipv6():
        return socket.create_server(("127.0.0.1" if on_loopback else "", port), backlog=4096)
    return socket.create_server(
        ("", port), family=socket.AF_INET6, backlog=4096, dualstack_ipv6=True
    )


def reserve_port(server: socket.socket) -> socket.socket:
    """A socket that keeps the server's port after it closes, for another program to listen on.

    Linux gives a bound port to nobody who asks for any free one. As this socket does not listen, a
    program that names the port and sets SO_REUSEADDR gets it, as torch and Ray do.
    """
    reserved = socket.socket(server.family)
    if server.family == socket.AF_INET6:
        reserved.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # This lets it bind while the server still listens, so that the port is never free.
    for each in (server, reserved):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    reserved.bind(server.getsockname())
    return reserved


class Beacon:
    """A server that answers a probe with its own random name, as hosts may share an address."""

    def __init__(self, on_loopback: bool) -> None:
        self._server, self.name = listen(on_loopback), secrets.token_hex(8)
        self.port: int = self._server.getsockname()[1]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._thread.start()

    def hand_over(self) -> socket.socket:
        """Stops answering, and returns the open socket, so that nothing else can take the port."""
        self._done.set()
        self._thread.join()
        self._server.settimeout(None)
        return self._server

    def _answer(self) -> None:
        self._server.settimeout(0.05)
        while not self._done.is_set():
            with contextlib.suppress(OSError), self._server.accept()[0] as caller:
                caller.sendall(self.name.encode())


def probe_addresses(targets: list[tuple[str, int, str]]) -> list[str | None]:
    """Connects to each (address, port, beacon name). Returns an error text or None for each."""
    with ThreadPoolExecutor(256) as threads:
        return list(threads.map(lambda target: _probe(*target), targets))


def _probe(address: str, port: int, name: str) -> str | None:
    try:
        with socket.create_connection((address, port), _CONNECT_TIMEOUT_S) as connection:
            answer = connection.recv(len(name), socket.MSG_WAITALL)
    except OSError as error:
        return (error.strerror or "no answer").lower()
    return None if answer == name.encode() else "another host answers"
