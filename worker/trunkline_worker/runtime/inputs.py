"""The tensors that a forward pass reads. They stay at fixed addresses, so that a recorded pass can be replayed."""

import numpy as np
import torch

from trunkline_kernels.operations import PAGE_SIZE, ForwardBatch
from trunkline_worker.core.step import StepPlan


class Inputs:
    def __init__(self, device: torch.device, num_rows: int, max_model_len: int, max_tokens: int) -> None:
        def ints(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.token_table = ints(num_rows, max_model_len)
        self._page_table = ints(num_rows, -(-max_model_len // PAGE_SIZE))
        self._token_ids = ints(max_tokens)
        self._places = ints(3, max_tokens)  # Each token's position, row, and index in the token table.
        self._host_places = self._places.cpu()

    def batch(self, num_tokens: int) -> ForwardBatch:
        positions, rows, _ = self._places[:, :num_tokens]
        return ForwardBatch(self._token_ids[:num_tokens], positions, rows, self._page_table)

    def load(self, plan: StepPlan) -> int:
        """Fill the tensors for a plan. Returns its number of tokens."""
        for admission in plan.admissions:
            self.token_table[admission.row, : len(admission.token_ids)] = torch.tensor(admission.token_ids)
        positions: list[int] = []
        rows: list[int] = []
        for chunk in plan.chunks:
            positions += range(chunk.start, chunk.end)
            rows += [chunk.row] * (chunk.end - chunk.start)
            if chunk.pages is not None:
                self._page_table[chunk.row, : len(chunk.pages)] = torch.tensor(chunk.pages)
        count = len(rows)
        places = self._host_places.numpy()[:, :count]
        places[0], places[1] = positions, rows
        np.add(places[0], places[1] * self.token_table.shape[1], out=places[2])
        self._places.copy_(self._host_places)
        torch.index_select(self.token_table.view(-1), 0, self._places[2, :count], out=self._token_ids[:count])
        return count
