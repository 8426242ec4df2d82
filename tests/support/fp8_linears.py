"""Compares the FP8 linear layers with the format's definition, on a CPU or a GPU."""

import itertools

import torch
import torch.distributed as dist

from tests.support import fp8, runs


def linears_against_the_definition(cases, device):
    """Each kind of layer, given its share of one matrix, must give its share of the results."""
    rank, world = dist.get_rank(), dist.get_world_size()
    for run in cases:
        model = runs.load_model(run, device)
        attention = model.chunks[0].decoder.layers[0].self_attention
        linears = enumerate((attention.linear_qkv, attention.linear_proj))
        for (axis, linear), count in itertools.product(linears, (40, 264)):
            torch.manual_seed(0)
            outputs, inputs = linear.output_size, linear.input_size
            # Tokens differ in size, and their number is no multiple of 16.
            x, d_out = (
                torch.randn(count, 1, n) * 2.0 ** torch.randint(-3, 3, (count, 1, 1))
                for n in (inputs, outputs)
            )
            given = [x, torch.randn(outputs, inputs), torch.randn(outputs)][: 3 - axis]
            given, d_out = [a.bfloat16().float().requires_grad_() for a in given], d_out.bfloat16()
            out = fp8.linear(*given)
            expected = [out, *torch.autograd.grad(out, given, d_out.float())]
            tokens = 0 if linear.sequence_parallel else None
            splits = [tokens, 2, 1] if axis else [2, tokens, 0, 0]

            def own(tensors, splits=splits):
                pairs = zip(tensors, splits, strict=True)
                return [(a if n is None else a.chunk(world, n)[rank]).detach() for a, n in pairs]

            d_out, x, *weights = (a.to(device, torch.bfloat16) for a in own([d_out, *given]))
            for weight, value in zip(linear.parameters(), weights, strict=True):
                weight.data, weight.main_grad = value, torch.ones_like(value, dtype=torch.float32)
            linear.zero_grad()
            model.weights_changed()
            (out := linear(x.requires_grad_())[0]).backward(d_out)
            found = [
                out,
                x.grad,
                linear.weight.main_grad - 1,
                *([] if axis else [linear.bias.grad]),
            ]
            for ours, theirs in zip(found, own(expected), strict=True):
                # Up to two roundings to bf16. Without FP8 it would be off by 4%.
                assert (ours.cpu() - theirs).norm() < 2**-8 * theirs.norm()
