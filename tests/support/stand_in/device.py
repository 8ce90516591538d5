"""Makes a CPU build of torch act as if it had "cuda:0": real values, with a GPU's rules about where they are."""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)

_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "equal"}
_DATA_DEPENDENT = {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount", "repeat_interleave"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def on_device(tensor):
    return getattr(_storage(tensor), "on_device", False)


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda")))


def makes_the_host_wait(name, tensors):
    is_masked = name in ("__getitem__", "__setitem__") and any(each.dtype is torch.bool for each in tensors[1:])
    return is_masked or name in _READS | _DATA_DEPENDENT | _FROM_HOST_DATA


class PretendDevice(TorchFunctionMode):
    """Refuses operations that mix host and device tensors, and lists those that would make the host wait."""

    def __init__(self):
        super().__init__()
        self.waits = []
        self.calls = Counter()  # Of the operations on the device.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and function.__self__.__name__ == "device":
            return DEVICE if on_device(args[0]) else function(*args)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sides = {on_device(tensor) for tensor in tensors if tensor.ndim or on_device(tensor)}
        if name in ("to", "cpu"):
            return self._move(function, args, kwargs)
        if len(sides) > 1 and name not in ("copy_", "__setitem__"):
            raise RuntimeError(f"{name} mixes host and device tensors")

        is_on_device = True in sides
        if kwargs.get("device") is not None:
            is_on_device, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if is_on_device and (len(sides) > 1 or makes_the_host_wait(name, tensors)):
            self.waits.append(name)
        self.calls[name] += is_on_device and name != "__get__"
        result = function(*args, **kwargs)
        if is_on_device and name != "copy_":
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    _storage(leaf).on_device = True
        return result

    def _move(self, function, args, kwargs):
        source, *others = args
        target = function.__name__ != "cpu" and on_device(source)
        for other in (*others, *kwargs.values()):
            if isinstance(other, Tensor):
                target = on_device(other)
            elif _is_device(other):
                target = torch.device(other).type == "cuda"
        others = ["cpu" if _is_device(other) else other for other in others]
        result = function(source, *others, **{key: value for key, value in kwargs.items() if key != "device"})
        if target != on_device(source):
            self.waits.append(function.__name__)
            result = result.clone()
        _storage(result).on_device = target
        return result
