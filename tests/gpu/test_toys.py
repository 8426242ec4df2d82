from tests.extending.package_copy import run_with_toys


def test_cuda_graphs_train_every_weight_of_another_familys_mlp(tmp_path):
    assert run_with_toys(tmp_path, "-k", "on_a_gpu").startswith("1 passed")
