"""`nodewise doctor --layouts`. As nodes of one rank each, NCCL's ranks share one GPU."""

import pytest

from tests.support.commands import nodewise


@pytest.mark.parametrize(("ranks", "layouts"), [(2, 5), (4, 13)])
def test_every_layout_trains_as_one_rank_does(ranks, layouts, tmp_path):
    keys = [f"cluster.nodes={ranks}", "cluster.devices_per_node=1", "cluster.launcher=local"]
    options = [f"--set={key}" for key in [*keys, "cluster.env={NCCL_IB_DISABLE: '1'}"]]
    log = tmp_path / "results/layouts/logs/doctor-node0.log"
    try:
        said = nodewise("doctor", "--layouts", *options, cwd=tmp_path)
    finally:
        print(log.read_text() if log.exists() else "There is no log.")
    assert f"All {layouts} layouts train as one rank does." in said
    assert "in bf16" in log.read_text()
    assert "Triton cannot compile" not in said
