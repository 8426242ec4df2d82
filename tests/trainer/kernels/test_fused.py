import logging
import os

import torch

from nodewise.trainer.kernels.choose import Kernels, fused_if_they_compile
from tests.support.ranks import on_ranks
from tests.trainer.kernels.cases import compare_all


def _interpreted(device):
    os.environ["TRITON_INTERPRET"] = "1"
    import importlib

    import triton.language

    # Triton's own helpers were decorated before the switch was set.
    importlib.reload(triton.language.standard)
    importlib.reload(triton.language)
    # The interpreter takes a loop's bounds by `int`, which NumPy refuses for its 1-D scalars.
    interpreter = importlib.import_module("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index
    compare_all(device, torch.float32)


def test_fused_kernels_match_plain_torch_in_tritons_interpreter():
    on_ranks(1, _interpreted)


def test_where_triton_cannot_compile_there_is_one_warning_and_plain_torch(caplog):
    with caplog.at_level(logging.WARNING, "nodewise"):
        assert fused_if_they_compile(torch.device("cpu")) == Kernels()
    assert ["Triton cannot compile" in message for message in caplog.messages] == [True]
