"""A make-believe CUDA device, to find misplaced tensors on a machine without one.

Everything is computed on the CPU, in float32. A tensor "on the device" is one whose storage has a
mark, and mixing marked with unmarked tensors fails where CUDA would. It says nothing of CUDA's
kernels, precision, memory or speed.
"""

import sys
from contextlib import contextmanager
from traceback import walk_stack
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
KERNEL_STARTUP = f"""import runpy
_simulation = runpy.run_path({__file__!r})["simulated_cuda"]()
_simulation.__enter__()
"""
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
SHAPED_BY_VALUES = {"nonzero", "unique", "masked_select", "argwhere"}
# The first is not ours, and the second must learn the length of a batch's longest turn.
MAY_READ = "transformers", "causalnb.generation.recurrent_speakers"
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
# These take their second tensor from the host, and give it back there.
HOST_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence", "gru", "lstm", "tensor_split"}


def on_device(value):
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    holder = value.untyped_storage() if dense else value
    return isinstance(value, Tensor) and getattr(holder, "simulated", False)


def mark(tensor):
    (tensor.untyped_storage() if tensor.layout == torch.strided else tensor).simulated = True
    return tensor


def names_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def moved(tensor, wanted):
    if on_device(tensor) == wanted:
        return tensor
    return mark(tensor.clone()) if wanted else tensor.clone()


def refuse_in_a_training_step(name):
    frames = [frame for frame, _ in walk_stack(sys._getframe(2))]
    in_step = any(frame.f_code.co_qualname == "train.<locals>.loss_at" for frame in frames)
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    caller = next(module for module in modules if not module.startswith("torch"))
    if in_step and not caller.startswith(MAY_READ):
        raise RuntimeError(f"{name} copies from cuda to the host in every training step")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.simulated = names_cuda(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return CUDA if self.simulated else CPU


class SimulatedCuda(TorchFunctionMode):
    """`reads` counts the times that the host has waited for a value from the device."""

    reads = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            return self.attribute(func, args[0])
        first = bool(args) and on_device(args[0])
        if name == "_parse_to":  # a module may be sent to wherever a tensor is
            device, *rest = func(*args, **kwargs)
            return CUDA if first else device, *rest
        if first and (name in READS or name in SHAPED_BY_VALUES):
            self.reads += 1
            refuse_in_a_training_step(name)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self.move(name, *args, **kwargs)
        if first and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        wanted = any(map(on_device, tensors))
        if kwargs.get("device") is not None:
            wanted = names_cuda(kwargs["device"])
            kwargs["device"] = CPU if wanted else kwargs["device"]
        elif name in ("__getitem__", "__setitem__"):
            if not first and any(on_device(i) and i.ndim for i in tree_leaves(args[1])):
                raise RuntimeError("indices should be on the cpu or on the indexed tensor's device")
            wanted = first
        elif name in MAY_MIX:
            wanted = first
        elif name in HOST_LENGTHS:
            if any(on_device(t) and t.dtype == torch.int64 and t.ndim for t in tensors[1:]):
                raise RuntimeError(f"{name} takes its lengths on the cpu")
        elif wanted and not all(on_device(t) or not t.ndim for t in tensors):
            raise RuntimeError(f"{name}: expected all tensors on one device, found cuda:0 and cpu")
        if (source := kwargs.get("generator")) and names_cuda(source.device) != wanted:
            raise RuntimeError(
                f"{name}: the generator is on {source.device}, and the tensor is not"
            )

        result = func(*args, **kwargs)
        if name in ("as_tensor", "asarray"):
            return moved(result, wanted)
        for part in tree_leaves(result) if wanted else []:
            if isinstance(part, Tensor) and not (
                name in HOST_LENGTHS - {"tensor_split"} and part.dtype == torch.int64
            ):
                mark(part)
        return result

    @staticmethod
    def attribute(getter, tensor):
        value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
        if not on_device(tensor):
            return value
        if name == "grad" and value is not None:
            return mark(value)
        return {"device": CUDA, "is_cuda": True, "is_cpu": False}.get(name, value)

    @staticmethod
    def move(name, tensor, *args, copy=False, **kwargs):
        if name in ("cuda", "cpu"):
            return moved(tensor, name == "cuda")
        if args and isinstance(args[0], Tensor):
            device, dtype = CUDA if on_device(args[0]) else CPU, args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        wanted = on_device(tensor) if device is None else names_cuda(device)
        place = CPU if device is None or wanted else device
        result = tensor.to(place, dtype, copy=copy or wanted != on_device(tensor))
        return mark(result) if wanted else result


@contextmanager
def simulated_cuda():
    answers = {
        "is_available": True,
        "is_bf16_supported": False,
        "is_current_stream_capturing": False,
        "device_count": 0,
        "current_device": 0,
    }
    fakes = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    with (
        patch.dict("os.environ", ACCELERATE_USE_CPU="true"),
        patch.multiple(torch.cuda, **fakes),
        patch("torch.Generator", Generator),
        SimulatedCuda() as device,
    ):
        yield device
