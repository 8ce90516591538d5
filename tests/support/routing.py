"""A case of group-limited routing whose choices are worked out here, for both back ends."""

from dataclasses import dataclass

from trunkline_kernels.cases.experts import ExpertsCase
from trunkline_kernels.reference.backend import route


@dataclass(frozen=True, kw_only=True)
class _TiedGroups(ExpertsCase):
    def operands(self, setup):
        x, logits, experts, buffers = super().operands(setup)
        experts.routing.choice_bias.fill_(-2)
        logits.zero_()
        logits[1, [9, 11, 15, 16, 93, 94]] = 1  # Groups 3, 5 and 31 tie.
        logits[2, [3, 4, 93, 95]], logits[2, 6] = 2, 9  # The best expert's group is only third.
        assert route(logits, experts.routing)[0].tolist() == [[0, 1, 2, 3, 4], [9, 11, 15, 16, 10], [3, 4, 93, 95, 5]]
        return x, logits, experts, buffers


TIED_GROUPS = _TiedGroups(
    tokens=3, hidden=16, inner=8, experts=96, top_k=5, num_groups=32, top_groups=2, is_sigmoid=True
)
