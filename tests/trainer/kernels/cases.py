"""Compares each fused kernel, and its gradients, with the plain one in fp32."""

import torch

from nodewise.trainer.kernels.choose import Kernels, fused_kernels


def compare_all(device, dtype):
    torch.manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, device=device).to(dtype)

    for width in (24, 896):
        _compare("rms_norm", draw(5, 1, width), draw(width), 1e-5)
        _compare("add_rms_norm", draw(5, 1, width), draw(5, 1, width), draw(width), 1e-5)
    _compare("rms_norm", draw(600, 1, 8), draw(8), 1e-5)
    for width in (48, 2500):
        _compare("swiglu", draw(3, 1, 2 * width))
    for groups, queries, dim in ((2, 7, 64), (3, 1, 24), (1, 4, 128)):
        angles = torch.randn(5, dim // 2, device=device)
        for scales in ((None, None), (draw(dim), draw(dim))):
            qkv = draw(5, groups, queries + 2, dim)
            _compare(
                "split_and_rotate", qkv, angles.cos(), angles.sin(), *scales, 1e-6, fixed=(1, 2)
            )
    for width, columns in ((272, 263), (40_000, 39_999), (32, 32)):
        _compare_softmax(draw(4, width) * 4, columns)
        logits = (draw(4, width) * 4)[:, :columns]
        sums = [k.block_sums(logits, 1.25, 512) for k in (fused_kernels(), Kernels())]
        torch.testing.assert_close(*sums, **_tolerance(torch.float32))
    # The last has so many rows that no sequence is split.
    for rows, groups, queries, dim in ((3, 2, 7, 64), (4, 1, 1, 24), (9, 16, 2, 8)):
        new = [draw(rows, groups * heads, dim) for heads in (queries, 1, 1)]
        _compare_decoding(*new, draw(2, rows + 2, groups, 192, dim))


def _compare_decoding(q, k, v, cache):
    slots = torch.arange(len(q), 0, -1, device=q.device)
    positions = torch.tensor([0, 191, 64, 33, 1, 2, 3, 4, 5], device=q.device)[: len(q)]
    exact = cache.float().clone()
    expected = Kernels().attend_to_cache(q.float(), k.float(), v.float(), *exact, slots, positions)
    found = fused_kernels().attend_to_cache(q, k, v, *cache, slots, positions)
    torch.testing.assert_close(found.float(), expected, **_tolerance(q.dtype))
    assert torch.equal(cache.float(), exact)


def _tolerance(dtype):
    return {"atol": 2e-5, "rtol": 2e-5} if dtype == torch.float32 else {"atol": 4e-2, "rtol": 2e-2}


def _compare(name, *arguments, fixed=()):
    def run(kernels, dtype):
        inputs = [
            a.to(dtype).clone().requires_grad_() if torch.is_tensor(a) and n not in fixed else a
            for n, a in enumerate(arguments)
        ]
        outputs = getattr(kernels, name)(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        above = [torch.randn(out.shape, device=out.device).bfloat16().to(dtype) for out in outputs]
        leaves = [a for a in inputs if torch.is_tensor(a) and a.requires_grad]
        return [x.float() for x in (*outputs, *torch.autograd.grad(outputs, leaves, above))]

    dtype = arguments[0].dtype
    found, expected = run(fused_kernels(), dtype), run(Kernels(), torch.float32)
    torch.testing.assert_close(found, expected, **_tolerance(dtype))


def _compare_softmax(logits, columns):
    # Two of the targets belong to other ranks.
    targets = torch.tensor([0, columns - 1, -3, logits.shape[1] + 5], device=logits.device)
    weights = torch.tensor([1.0, -0.5, 2.0, 0.25], device=logits.device)
    total = Kernels().log_sum_exp(logits, columns, 1.25)
    torch.testing.assert_close(fused_kernels().log_sum_exp(logits, columns, 1.25), total)
    for given in (None, total + 0.5):
        found, expected = logits.clone(), logits.float().clone()
        sums = [
            kernels.softmax_gradient(out, columns, 1.25, targets, weights, given)
            for kernels, out in ((fused_kernels(), found), (Kernels(), expected))
        ]
        torch.testing.assert_close(*sums)
        rtol = _tolerance(logits.dtype)["rtol"]
        torch.testing.assert_close(found.float(), expected, rtol=rtol, atol=1e-6)
