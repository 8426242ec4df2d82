"""The ranks' port, from the check of the links until another trainer listens on it."""

import socket
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from nodewise.cluster.preflight.probe import listen, reserve_port
from nodewise.trainer.entrypoints import engine


@pytest.mark.parametrize("on_loopback", [True, False])
@pytest.mark.parametrize("use_libuv", [True, False])
def test_it_is_never_free_and_yet_torch_can_serve_on_it(on_loopback, use_libuv):
    server = listen(on_loopback)
    address = ("127.0.0.1", server.getsockname()[1])
    with reserve_port(server):
        with server:
            for _ in range(8):
                with socket.create_connection(address, 5):
                    server.accept()[0].close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address, 5)
        served = dist.TCPStore(*address, is_master=True, use_libuv=use_libuv)
        dist.TCPStore(*address, is_master=False).set("key", "value")
        assert served.get("key") == b"value"


@pytest.mark.parametrize("on_loopback", [True, False])
def test_it_stays_taken_until_it_is_let_go(on_loopback):
    with listen(on_loopback) as server:
        address, reserved = ("127.0.0.1", server.getsockname()[1]), reserve_port(server)
    with socket.socket() as other:
        with reserved, pytest.raises(OSError, match="already in use"):
            other.bind(address)
        other.bind(address)


def test_it_is_still_taken_when_the_trainer_starts(monkeypatch):
    def train(*_):
        with socket.socket() as other, pytest.raises(OSError, match="already in use"):
            other.bind(address)
        started.append(True)

    server, started = listen(on_loopback=True), []
    address = server.getsockname()
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "NODEWISE_STORE_FD": server.detach()}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(engine, "_check_links", lambda task, rank, held: held.close())
    monkeypatch.setattr(engine, "_train", train)
    for name in ("EngineRecorder", "bind_as_before"):
        monkeypatch.setattr(engine, name, lambda _: None)
    engine.run(SimpleNamespace(handover=SimpleNamespace(log="trainer"), remaining=1))
    assert started
