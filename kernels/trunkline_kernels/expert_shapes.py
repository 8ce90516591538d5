"""What the kernels of both back ends require of a mixture of experts. They take raw pointers, and check nothing."""

from trunkline_kernels.operands import Experts, Routing


def check_experts(experts: Experts) -> None:
    hidden, inner = experts.downs[0].num_outputs, experts.downs[0].num_inputs
    pairs = zip(experts.ups, experts.downs, strict=True)
    shapes = {(up.num_outputs, up.num_inputs, down.num_outputs, down.num_inputs) for up, down in pairs}
    if shapes not in ({(2 * inner, hidden, hidden, inner)}, {(inner, hidden, hidden, inner)}):
        raise ValueError("expected experts of one shape, all with a gate or all without")
    _check_routing(experts.routing, len(experts.ups))


def _check_routing(routing: Routing, num_experts: int) -> None:
    if not 0 < routing.top_groups <= routing.num_groups:
        raise ValueError(f"expected top_groups from 1 to {routing.num_groups}, not {routing.top_groups}")
    group_size, remainder = divmod(num_experts, routing.num_groups)
    if routing.num_groups > 1:
        if remainder or group_size < 2:
            raise ValueError(
                f"expected {routing.num_groups} equal groups of 2 or more experts, not {num_experts} in all"
            )
        if not routing.is_sigmoid or routing.choice_bias is None:
            raise ValueError("expected sigmoid scores and a choice bias with groups of experts")
    if not 0 < routing.top_k <= (available := routing.top_groups * group_size):
        raise ValueError(f"expected at least top_k experts to choose from, not {routing.top_k} from {available}")
