"""A CPU kernel for torch's variable-length flash attention, with the rules that its CUDA source checks."""

import math

import torch

calls = []  # The context lengths that each call read.


@torch.library.impl("aten::_flash_attention_forward", "cpu")
def _attend(q, k, v, q_starts, k_starts, max_q, max_k, dropout, is_causal, debug, *, scale, seqused_k):
    assert q.dtype == k.dtype == v.dtype in (torch.bfloat16, torch.float16)
    assert all(each.dtype is torch.int32 and each.is_contiguous() for each in (q_starts, k_starts, seqused_k))
    assert len(q_starts) == len(k_starts) == len(seqused_k) + 1
    assert (q.stride(2), k.stride(2), v.stride(2), k.shape, q.shape[1] % k.shape[1]) == (1, 1, 1, v.shape, 0)
    assert q.shape[2] == k.shape[2] in range(8, 257, 8)
    assert max_q > 1 or len(q) == len(seqused_k)  # It then reshapes the queries, and never reads `q_starts`.
    assert (is_causal, dropout, debug) == (True, 0, False)

    out = torch.full(q.shape, math.nan, dtype=q.dtype)
    for entry, length in enumerate(seqused_k.tolist()):
        (first, end), start = q_starts[entry : entry + 2].tolist(), int(k_starts[entry])
        assert (end - first <= max_q, length <= max_k, 0 <= start <= len(k) - length) == (True, True, True)
        keys, values = (each[start:][:length].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[first:end].float(), keys) * scale
        hidden = torch.ones(end - first, length, dtype=torch.bool).triu(length - (end - first) + 1)
        out[first:end] = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -math.inf).softmax(2), values)
    calls.append([length for length in seqused_k.tolist() if length])
    return out, *(torch.empty(0) for _ in range(4))
