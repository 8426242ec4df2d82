import os
import pwd
import tempfile
import types

import pytest

from nodewise.cluster.preflight import host_info


@pytest.fixture
def survey(tmp_path, monkeypatch):
    """Surveys a host whose /etc, /sys, /tmp and home lie in `tmp_path`, with an empty PATH."""
    for name in [n for n in os.environ if n.startswith(("NCCL", "PYTORCH", "TRITON", "CUDA_D"))]:
        monkeypatch.delenv(name)
    for folder in ("etc", "home", "bin", "tmp"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: types.SimpleNamespace(pw_dir=tmp_path / "home"))
    # Reading every package's version is most of a survey's time.
    monkeypatch.setattr(host_info, "installed_version", lambda _: "1")
    monkeypatch.setattr(host_info, "_torch_cuda", lambda: None)

    def survey(accelerator="cuda", **variables):
        beacon = types.SimpleNamespace(port=1, name="")
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            return host_info.collect_host_info(beacon, [], tmp_path, accelerator, tmp_path)

    return survey
