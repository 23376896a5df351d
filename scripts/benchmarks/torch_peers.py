"""Gaussian log kernel sums as a careful user would write them in plain torch.

Each takes queries and data already divided by the bandwidth.
"""

import torch

aten = torch.ops.aten


def chunk_rows(data):
    return max(1, (2**28 if data.is_cuda else 2**21) // len(data))


def attention(query, data):
    """Fused attention: its log-sum-exp is the kernel sum, and its output the kernel-weighted mean."""
    padding = -(query.shape[1] + 1) % 8 if query.is_cuda else 0
    q = torch.nn.functional.pad(query, (0, 1 + padding), value=1.0)
    k = torch.cat([data, -0.5 * data.square().sum(1, keepdim=True)], 1)
    q, k = q[None, None], torch.nn.functional.pad(k, (0, padding))[None, None]
    if query.is_cuda:
        mean, log_sum = aten._scaled_dot_product_efficient_attention(
            q, k, k, None, True, scale=1.0
        )[:2]
    else:
        mean, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(q, k, k, scale=1.0)
    log_sum = log_sum[0, 0, : len(query)] - 0.5 * query.square().sum(1)
    return log_sum, mean[0, 0, :, : query.shape[1]]


def cdist_block(query, data):
    return (-0.5 * torch.cdist(query, data).square()).logsumexp(1)


def _difference_block(query, data):
    return (-0.5 * (query[:, None] - data).square().sum(2)).logsumexp(1)


def _product_block(query, data):
    return torch.addmm(-0.5 * data.square().sum(1), query, data.T).logsumexp(
        1
    ) - 0.5 * query.square().sum(1)


def compiled_block(dim):
    torch.compiler.reset()
    return torch.compile(_difference_block if dim <= 4 else _product_block, dynamic=False)


def chunked(block, query, data):
    return torch.cat([block(rows, data) for rows in query.split(chunk_rows(data))])


def keops(query, data):
    from pykeops.torch import LazyTensor

    distance2 = LazyTensor(query[:, None].contiguous()).sqdist(LazyTensor(data[None].contiguous()))
    return (-0.5 * distance2).logsumexp(dim=1)[:, 0]
