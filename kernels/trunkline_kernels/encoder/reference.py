"""The encoder operations in plain torch: the definition that the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from trunkline_kernels.encoder.operations import BidirectionalSpec, TextBounds
from trunkline_kernels.operands import Matrix
from trunkline_kernels.reference.backend import TorchKernels


class TorchEncoderKernels(TorchKernels):
    def attend_bidirectional(self, qkv: Tensor, spec: BidirectionalSpec, texts: TextBounds, out: Tensor) -> None:
        for start, end in dict(zip(texts.starts.tolist(), texts.ends.tolist(), strict=True)).items():
            heads = qkv[start:end].view(end - start, 3, spec.num_heads, spec.head_dim).permute(1, 2, 0, 3)
            if spec.rope_table is not None:
                cos, sin = spec.rope_table[: end - start].chunk(2, dim=-1)
                low, high = heads[:2].chunk(2, dim=-1)
                heads[:2] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
            queries, keys, values = heads.float()
            positions = torch.arange(end - start, device=qkv.device)
            offsets = positions - positions[:, None]
            scores = queries @ keys.mT * spec.head_dim**-0.5
            if spec.position_bias is not None:
                scores += spec.position_bias[:, offsets + spec.bias_columns // 2]
            weights = scores.masked_fill(offsets.abs() > spec.reach, -torch.inf).softmax(dim=-1)
            out[start:end] = (weights @ values).transpose(0, 1).flatten(1)

    def gelu_linear(self, x: Tensor, matrix: Matrix, product: Tensor, out: Tensor) -> None:
        self.linear(x, matrix, product)
        gate, *up = product.chunk(product.shape[1] // out.shape[1], dim=1)
        out.copy_(functional.gelu(gate) * (up[0] if up else 1))
