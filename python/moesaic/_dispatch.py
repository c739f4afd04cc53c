"""How a call reaches C++: directly, or through PyTorch's dispatcher, and on which back end."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moesaic import _native

_library = torch.library.Library("moesaic", "DEF")
_backend = ""

# The dispatch keys of ordinary tensors, when no mode or transform is waiting below autograd.
_PLAIN_KEYS = functools.reduce(
    lambda keys, name: keys.add(getattr(torch._C.DispatchKey, name)),
    ("CUDA", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "BackendSelect"),
    torch._C.DispatchKeySet(torch._C.DispatchKey.CPU),
).raw_repr()


class Backend(NamedTuple):
    """A back end of this build. A name with a slash pins one tile size of the back end before the slash."""

    name: str
    device: str  # "cpu" or "cuda"
    runs_here: bool


def backends(cuda_device: int = 0) -> list[Backend]:
    """The back ends in this build, best first within each device type."""
    return [Backend(*fields) for fields in _native.backends(cuda_device)]


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Runs every operator on the back end `name`, or on the best one for None and for the other type of device.

    The choice holds for the whole process, so that it reaches the threads that autograd runs on.
    """
    global _backend
    names = [backend.name for backend in backends()]
    if name is not None and name not in names:
        raise ValueError(f"moesaic.use_backend: name is {name!r}, expected one of: {' '.join(names)}.")
    previous, _backend = _backend, name or ""
    try:
        yield
    finally:
        _backend = previous


class Operator:
    """A C++ operator, registered as `torch.ops.moesaic.<name>`.

    `allocate` makes its outputs from its inputs' metadata, for real and fake tensors alike. An output that is not
    wanted is None, which the dispatcher returns as an empty tensor. The dispatcher costs more host time than a small
    layer takes on a GPU, so a call goes through it only when something there needs it.
    """

    def __init__(self, name: str, inputs: str, outputs: int, allocate: Callable[..., tuple[Any, ...]]) -> None:
        self.allocate = allocate
        self.with_gradient: Callable[..., Any] = self._no_gradient  # runs in its place when autograd is recording
        self.kernel = getattr(_native, name)
        _library.define(f"{name}({inputs}) -> ({', '.join(['Tensor'] * outputs)})", tags=torch.Tag.pt2_compliant_tag)
        self.registered = getattr(torch.ops.moesaic, name).default
        arguments = self.registered._schema.arguments
        self.argument_names = [argument.name for argument in arguments]
        self.tensor_names = [argument.name for argument in arguments if "Tensor" in str(argument.type)]
        _library.impl(name, lambda *args: _as_tensors(self.run(args), args), "CompositeExplicitAutograd")
        _library.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(self.registered, lambda *args: _as_tensors(allocate(*args), args), lib=_library)

    def _autograd_kernel(self, keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        if _wants_gradient(args):
            outputs = self.with_gradient(*args)
            return _as_tensors(outputs, args) if isinstance(outputs, tuple) else outputs
        if keys.raw_repr() & ~_PLAIN_KEYS == 0:  # as in compiled code, where a second dispatch would double the cost
            return _as_tensors(self.run(args), args)
        with torch._C._AutoDispatchBelowAutograd():
            return self.registered(*args)

    def _no_gradient(self, *_: Any) -> Any:
        raise NotImplementedError(f"{self.registered.name()} has no gradient.")

    def run(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        outputs = self.allocate(*args)
        self.kernel(args + outputs, _backend)
        return outputs

    def __call__(self, *args: Any) -> Any:
        if _needs_dispatcher(args):
            return self.registered(*args)
        return self.with_gradient(*args) if _wants_gradient(args) else _unpack(self.run(args))

    def into(self, args: tuple[Any, ...], out: Tensor | None) -> Tensor:
        """Calls an operator of one output, which goes to `out` if that is given."""
        with_out = args if out is None else (*args, out)
        if _needs_dispatcher(with_out) or _wants_gradient(with_out):
            return copy_to(out, self(*args))
        if out is None:
            return self.run(args)[0]
        self.kernel(with_out, _backend)
        torch.autograd.graph.increment_version(out)
        return out


def copy_to(out: Tensor | None, result: Tensor) -> Tensor:
    """Honours an `out` argument for a result that was made elsewhere."""
    if out is None:
        return result
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"moesaic: out is {out.dtype} {list(out.shape)} on {out.device}, "
            f"expected {result.dtype} {list(result.shape)} on {result.device}."
        )
    return out.copy_(result)


def _unpack(outputs: tuple[Any, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs


def _as_tensors(outputs: tuple[Tensor | None, ...], args: tuple[Any, ...]) -> Any:
    if len(outputs) == 1 and outputs[0] is not None:
        return outputs[0]
    any_input = next(argument for argument in args if isinstance(argument, Tensor))
    return _unpack(tuple(any_input.new_empty(0) if output is None else output for output in outputs))


def _has_tangent(argument: Any) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    if torch.compiler.is_compiling():
        return True
    if forward_ad._current_level >= 0 and any(_has_tangent(argument) for argument in args):
        raise NotImplementedError("moesaic has no forward-mode derivatives.")
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing() or _native.needs_dispatcher(args)


def _wants_gradient(args: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and _native.any_requires_grad(args)
