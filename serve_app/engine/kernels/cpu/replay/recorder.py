"""Replay a decode step on a CPU: queues of kernels, and PyTorch's operations between them.

A replay needs none of the model's Python, makes no views and allocates next to nothing.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from serve_app.engine.kernels.contract import Pass, Workload
from serve_app.engine.kernels.cpu.launches import encode
from serve_app.engine.kernels.cpu.replay.tracing import (
    Call,
    NotReplayableError,
    Trace,
    memory_of,
    tensors_in,
    trace,
)
from serve_app.engine.kernels.cpu.threads import run_launches
from serve_app.private.torch import function_named

Action = Callable[[], object]

_LARGEST_RECORDING = 32  # with more tokens, Python's share of a step is small
_COPIES = ("to", "_to_copy", "type_as", "clone", "contiguous", "reshape", "flatten")


class CpuRecorder:
    def __init__(self) -> None:
        self._writers: dict[Any, Callable[..., object] | None] = {}

    def sizes(self, most_tokens: int) -> list[int]:
        return list(range(1, min(most_tokens, _LARGEST_RECORDING) + 1))

    def mixed_sizes(self, most_tokens: int) -> list[int]:
        """None, since padding would cost more than Python does."""
        return []

    def workloads(self) -> list[Workload]:
        """One, since a kernel skips what no adapter needs."""
        return [Workload.SCALED_INPUTS]

    def record(self, run: Pass) -> Pass | None:
        try:
            calls, output = _in_shared_memory(trace(run))
        except NotReplayableError:
            return None
        actions: list[Action] = []
        for is_kernel, group in groupby(calls, key=lambda call: call.is_kernel):
            together = list(group)
            actions += [_Launches(together)] if is_kernel else map(self._action, together)

        def replay() -> Tensor:
            for action in actions:
                action()
            return output

        return replay

    def _action(self, call: Call) -> Action:
        """It writes the operation's results where the recording has them."""
        operation = partial(call.function, *call.args, **call.kwargs)
        if not call.results:
            return operation
        if call.function.overloadpacket.__name__ in _COPIES:
            return partial(call.results[0].view(call.args[0].shape).copy_, call.args[0])
        if call.function not in self._writers:
            self._writers[call.function] = _writer(call)
        writer = self._writers[call.function]
        if writer:
            return partial(writer, *call.args, **call.kwargs, out=_out(call))

        def run_and_copy() -> None:
            for place, result in zip(call.results, tensors_in([operation()]), strict=True):
                place.copy_(result)

        return run_and_copy


class _Launches:
    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls  # which keep alive the tensors whose addresses are used
        self._encoded = array("q", [v for call in calls for v in encode(call.function, call.args)])
        self._threads = torch.get_num_threads()

    def __call__(self) -> None:
        # A copy, because running uses up the counters.
        run_launches(self._encoded[:], self._threads)


def _writer(call: Call) -> Callable[..., object] | None:
    """PyTorch's function of the same name, if that takes these arguments and `out`."""
    function = function_named(call.function.overloadpacket.__name__)
    # Zeros are valid as indices too, and what the tensors hold now is not.
    zeros = _with_tensors(call, torch.zeros_like)
    try:
        function(*zeros.args, **zeros.kwargs, out=_out(zeros))  # type: ignore[misc]
    except (TypeError, RuntimeError):
        return None
    return function


def _out(call: Call) -> Any:
    return call.results[0] if len(call.results) == 1 else tuple(call.results)


def _in_shared_memory(traced: Trace) -> tuple[list[Call], Tensor]:
    """The calls and the output, with each temporary where an earlier one has been."""
    last_uses: dict[int, int] = {}
    for index, call in enumerate(traced.calls):
        last_uses |= dict.fromkeys(map(memory_of, call.tensors()), index)
    last_uses[memory_of(traced.output)] = len(traced.calls)
    free: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)
    places: dict[int, torch.UntypedStorage] = {}

    def moved(tensor: Tensor) -> Tensor:
        memory = memory_of(tensor)
        if not memory or memory not in traced.temporaries:
            return tensor
        if memory not in places:
            size = traced.temporaries[memory].nbytes()
            places[memory] = free[size].pop() if free[size] else torch.UntypedStorage(size)
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        alias: Tensor = tensor.new_empty(0).set_(places[memory], *layout)
        return alias

    calls = []
    for index, call in enumerate(traced.calls):
        calls.append(_with_tensors(call, moved))
        for memory in set(map(memory_of, call.tensors())):
            if memory in places and last_uses[memory] == index:
                free[places[memory].nbytes()].append(places[memory])
    return calls, moved(traced.output)


def _with_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    def changed(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        return [changed(each) for each in value] if isinstance(value, list | tuple) else value

    kwargs = {name: changed(value) for name, value in call.kwargs.items()}
    return replace(call, args=changed(call.args), kwargs=kwargs, results=changed(call.results))
