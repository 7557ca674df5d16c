"""Record the operators that a function calls, and call them again. Added to vLLM by vllm-forge.

A tape has buffers of its own, so it needs no operator that only makes or views a tensor.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_READERS = {"item", "tolist", "numpy", "data_ptr", "__array__", "__bool__", "__index__", "__int__"}
_READERS |= {"__float__", "__dlpack__", "__repr__", "__format__", "__contains__", "untyped_storage"}
_UNREPEATABLE = {
    "data_dependent_output",
    "dynamic_output_shape",
    "nondeterministic_seeded",
    "inplace_view",
}
_COPIES = ("_to_copy", "to", "type_as", "clone", "contiguous")


class Unrepeatable(Exception):
    """The text says why."""


def _tensors(*nested: Any) -> Iterator[Any]:
    return (each for each in tree_leaves(nested) if torch.is_tensor(each) and each.numel())


def _place(tensor: Any) -> int:
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage().data_ptr())


@dataclass
class _Call:
    operator: Any
    args: Any
    kwargs: Any
    result: Any


class Recording(TorchDispatchMode):  # type: ignore[misc]
    """It keeps every tensor, so that no two of them have the same place."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.files: set[str] = set()
        """Of all the Python code that ran."""
        self.obstacles: list[str] = []
        obstacles = self.obstacles

        class Reads(TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(
                self, own: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if getattr(own, "__name__", "") in _READERS:
                    obstacles.append(f"Python reads a tensor with {own.__name__}")
                return own(*args, **kwargs or {})

        sys.setprofile(lambda frame, *_: self.files.add(frame.f_code.co_filename))
        try:
            with Reads(), self:
                self.result = function()
        finally:
            sys.setprofile(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler for this."""
        return False

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace in ("vllm", "vllm_ir"):  # written in Python, so we follow it inside
            with self:
                return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs or {})
        tags = {tag.name for tag in operator.tags}
        if operator.namespace not in ("aten", "_C") or tags & _UNREPEATABLE:
            self.obstacles.append(f"it calls {operator}")
        result = operator(*args, **kwargs or {})
        self.calls.append(_Call(operator, args, kwargs or {}, result))
        return result


@cache
def _with_out(operator: Any) -> Any:
    """The form of an operator that writes into a given tensor, if it has one."""

    def inputs(each: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in each._schema.arguments if not a.is_out]

    for each in (getattr(operator.overloadpacket, name) for name in operator.overloadpacket):
        outs = [a.name for a in each._schema.arguments if a.is_out]
        if outs == ["out"] and inputs(each) == inputs(operator):
            return each
    return None


def _into(buffer: Any, operator: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: buffer.copy_(operator(*args, **kwargs))


class Tape:
    """`given` are tensors that each step brings anew. An operator must take them as they are."""

    def __init__(self, recording: Recording, given: Mapping[Any, Any]) -> None:
        if recording.obstacles:
            raise Unrepeatable(recording.obstacles[0])
        self._calls: list[tuple[Any, list[Any], dict[str, Any]]] = []
        self._slots: list[tuple[list[Any], int, Any]] = []
        self._buffers: dict[int, Any] = {}
        keys = {id(tensor): key for key, tensor in given.items()}
        fresh = set(map(_place, given.values()))
        last_use = {_place(t): c for c in recording.calls for t in _tensors(c.args, c.kwargs)}
        last_use.pop(_place(recording.result), None)
        free: defaultdict[int, list[Any]] = defaultdict(list)
        for call in recording.calls:
            used = set(map(_place, _tensors(call.args, call.kwargs)))
            new = [each for each in _tensors(call.result) if _place(each) not in used]
            for each in new:
                size = each.untyped_storage().nbytes()
                self._buffers[_place(each)] = (free[size] or [torch.UntypedStorage(size)]).pop()
            rest = [each for each in call.args if id(each) not in keys]
            if fresh.intersection(map(_place, _tensors(rest, call.kwargs))):
                raise Unrepeatable(f"{call.operator} takes a part of the step's description")
            self._add(call, new, keys)
            for place in used & self._buffers.keys():
                if last_use.get(place) is call:
                    free[self._buffers[place].nbytes()].append(self._buffers[place])
        self._result = self._moved(recording.result)

    def _moved(self, tensor: Any) -> Any:
        if not tensor.numel() or (buffer := self._buffers.get(_place(tensor))) is None:
            return tensor
        return tensor.new_empty(0).set_(
            buffer, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def _add(self, call: _Call, new: list[Any], keys: Mapping[int, Any]) -> None:
        operator, name = call.operator, call.operator.overloadpacket.__name__
        args, kwargs = tree_map_only(torch.Tensor, self._moved, (list(call.args), call.kwargs))
        slots = [(at, keys[id(each)]) for at, each in enumerate(call.args) if id(each) in keys]
        if not slots and (name.endswith(("empty", "empty_like")) or not (new or _acts(call))):
            return
        if new and not torch.is_tensor(call.result):
            raise Unrepeatable(f"{operator} has several results")
        function = operator._op
        if new and name in _COPIES:
            function, args, kwargs = self._moved(call.result).copy_, args[:1], {}
        elif new and _with_out(operator):
            function, kwargs = _with_out(operator)._op, kwargs | {"out": self._moved(call.result)}
        elif new:
            function = _into(self._moved(call.result), function)
        self._calls.append((function, args, kwargs))
        self._slots += [(args, at, key) for at, key in slots]

    def play(self, given: Callable[[Any], Any]) -> Any:
        for args, at, key in self._slots:
            args[at] = given(key)
        for function, args, kwargs in self._calls:
            function(*args, **kwargs)
        return self._result.clone()


def _acts(call: _Call) -> bool:
    """Of an operator that makes no new tensor. Some of vLLM's do not declare what they change."""
    return bool(call.operator._schema.is_mutable or call.operator.namespace != "aten")
