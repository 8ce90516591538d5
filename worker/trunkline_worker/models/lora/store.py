"""One rank's adapter slots, and the kernels that add them to the model's products."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline_kernels.lora import RANK_UNIT, Lora, SlotGroups, padded, slot_size
from trunkline_kernels.operands import Activation, Matrix
from trunkline_kernels.operations import Kernels
from trunkline_worker.models.lora.layout import LoraLimits
from trunkline_worker.models.weights.loader import HEAD
from trunkline_worker.models.weights.targets import Targets, Use

Fill = Callable[[Tensor, NDArray[np.integer]], None]  # Sets the start of a vector on the device, in step order.


class AdapterStore:
    """All its memory is allocated here, at fixed addresses, so recordings and CUDA graphs outlive any load."""

    def __init__(
        self,
        kernels: Kernels,
        targets: Targets,
        limits: LoraLimits,
        dtype: torch.dtype,
        *,
        rank: int,
        num_rows: int,
        max_tokens: int,
    ) -> None:
        """`rank` is this process's, among the worker's."""
        device, max_rank = kernels.device, padded(limits.max_rank, RANK_UNIT)
        shapes = [(part.num_inputs, part.num_outputs) for target in targets.found for part in target.parts]
        self.pieces = [piece for target in targets.found for piece in target.pieces]  # In the header's order.
        self._kernels, self.rank = kernels, rank
        self._slots = kernels.lora_store(limits.max_loras, slot_size(shapes, max_rank, dtype), dtype)
        self._row_slots = torch.zeros(1 + num_rows, dtype=torch.int32, device=device)
        self._known_slots = np.zeros(1 + num_rows, np.int32)
        self._tokens, self._logits = (SlotGroups.allocate(limits.max_loras, max_tokens, device) for _ in range(2))
        shrunk = torch.zeros(max_tokens * max(len(target.parts) for target in targets.found) * max_rank, device=device)
        self.num_bytes = self._slots.nbytes + shrunk.nbytes

        loras: dict[tuple[int, bool], Lora] = {}
        first_entry = 0
        for matrix, pieces, parts in targets.found:
            loras[id(matrix), pieces[0].use is Use.LOOKUP] = Lora(
                store=self._slots,
                first_entry=first_entry,
                parts=parts,
                part_table=torch.tensor(parts, dtype=torch.int32, device=device),
                max_rank=max_rank,
                groups=self._logits if pieces[0].module == HEAD else self._tokens,
                shrunk=shrunk,
            )
            first_entry += len(parts)
        self.kernels = cast(Kernels, AdaptedKernels(kernels, loras))

    def load(self, slot: int, image: bytes, fill: Fill) -> None:
        if not 0 < slot <= len(self._slots):
            raise ValueError(f"there is no adapter slot {slot}")
        fill(self._slots[slot - 1].view(torch.uint8), np.frombuffer(image, np.uint8))

    def assign(self, slots: Mapping[int, int], fill: Fill) -> None:
        """Set the slots of some rows."""
        if changed := {row: slot for row, slot in slots.items() if slot != self._known_slots[row]}:
            if not all(0 <= slot <= len(self._slots) for slot in changed.values()):
                raise ValueError(f"expected adapter slots up to {len(self._slots)}: {changed}")
            self._known_slots[list(changed)] = list(changed.values())
            fill(self._row_slots, self._known_slots)

    def select_tokens(self, rows: Tensor) -> None:
        """Call it before a forward pass, with each token's row."""
        self._kernels.group_by_slot(self._row_slots, rows, self._tokens)

    def select_logits(self, indices: Tensor) -> None:
        """Call it before the head, with the tokens of the last pass that it takes."""
        self._kernels.group_by_slot(self._tokens.slots, indices, self._logits)


class AdaptedKernels:
    """Any kernels, with each token's adapter added after every product that has one. Other operations pass through.

    The base product runs unchanged on the whole batch, so any weight format works and base-model rows keep their bits.
    """

    def __init__(self, kernels: Kernels, loras: dict[tuple[int, bool], Lora]) -> None:
        """`loras` is keyed by a matrix's id, and by whether it is used as an embedding."""
        self._kernels, self._loras = kernels, loras

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor) -> None:
        self._kernels.embed(ids, table, out)
        self._add(ids, table, out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._kernels.linear(x, matrix, out)
        self._add(x, matrix, out)

    def head_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._kernels.head_linear(x, matrix, out)
        self._add(x, matrix, out)

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, product: Tensor, out: Tensor) -> None:
        self._kernels.activated_lora_linear(x, matrix, self._loras[id(matrix), False], activation, product, out)

    def _add(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if lora := self._loras.get((id(matrix), x.ndim == 1)):
            self._kernels.add_lora(x, lora, out)
