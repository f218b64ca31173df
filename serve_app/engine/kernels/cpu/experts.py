"""The kernel of the experts' products: the base's, and every line's own adapter, in one call."""

from typing import NamedTuple

from serve_app.engine.kernels import weights
from serve_app.engine.kernels.cpu.inputs import prepare, prepared_stride
from serve_app.engine.kernels.cpu.panels import SCRATCH_PER_INPUT, Matrix, multiply_panel
from serve_app.engine.kernels.cpu.product import expand, shrink
from serve_app.engine.kernels.cpu.scalars import Pointer, address_of, floats, integers
from serve_app.engine.kernels.cpu.target import PANEL
from serve_app.engine.kernels.cpu.threads import (
    HEADER,
    Argument,
    compiled,
    kernel,
    named,
    tasks,
    tasks_and_next,
    thread_index,
)


def scratch_floats(lines: int, inputs: int, largest_rank: int, experts: int, threads: int) -> int:
    per_thread = inputs * SCRATCH_PER_INPUT + 2 * experts
    return lines * (inputs + largest_rank + 2 * PANEL) + threads * per_thread


@compiled
def _end_of_run(tables: Pointer, line: int, end: int) -> int:
    """Where the lines end that have the same adapter as this one."""
    for other in range(line, end):
        if tables[other] != tables[line]:
            return other
    return end


@compiled
def _list_busy(starts: Pointer, experts: int, busy: Pointer) -> int:
    """Write down the experts that have any lines, and return their number."""
    count = 0
    for expert in range(experts):
        if starts[expert] < starts[expert + 1]:
            busy[count] = expert
            count += 1
    return count


class ExpertArguments(NamedTuple):
    out: Argument
    x: Argument
    lines: Argument
    scratch: Argument
    inputs: Argument
    outputs: Argument
    experts: Argument
    starts: Argument
    adapter_tables: Argument
    largest_rank: Argument
    linear_index: Argument
    adapter_kind: Argument
    threads: Argument
    matrix: Argument
    """One expert's panels after another's."""
    bias: Argument


@kernel
def project_experts(launch: Pointer) -> None:
    args = named(launch + HEADER, ExpertArguments)
    starts = integers(args.starts)
    tables = integers(args.adapter_tables)
    term_offset = args.linear_index * weights.COLUMNS
    matrix = named(integers(args.matrix), Matrix)
    expanded = floats(args.scratch) + thread_index() * args.inputs * SCRATCH_PER_INPUT
    prepared = floats(args.scratch) + args.threads * args.inputs * SCRATCH_PER_INPUT
    stride = prepared_stride(matrix)
    shrunk = prepared + args.lines * (args.inputs + PANEL)
    shrunk_stride = args.largest_rank + PANEL

    # Most experts get no line of a small step. Each thread lists the others for itself.
    busy = integers(address_of(shrunk + args.lines * shrunk_stride)) + thread_index() * args.experts
    busy_count = _list_busy(starts, args.experts, busy)

    for task in tasks(launch, 0, busy_count):
        expert = busy[task]
        for line in range(starts[expert], starts[expert + 1]):
            source = floats(args.x) + line * args.inputs
            prepare(matrix, expert, source, 0, prepared + line * stride, expanded)
        line = starts[expert]
        while line < starts[expert + 1]:
            end = _end_of_run(tables, line, starts[expert + 1])
            shrink(
                integers(tables[line]) + term_offset, expert, args.adapter_kind,
                floats(args.x) + line * args.inputs, args.inputs, end - line,
                shrunk + line * shrunk_stride, shrunk_stride,
            )  # fmt: skip
            line = end

    panel_count = (args.outputs + PANEL - 1) // PANEL
    for task, following in tasks_and_next(launch, 1, busy_count * panel_count):
        expert = busy[task // panel_count]
        panel = task % panel_count
        next_panel = busy[following // panel_count] * panel_count + following % panel_count
        first = starts[expert]
        rows = starts[expert + 1] - first
        to = floats(args.out) + (first * args.outputs + panel * PANEL)
        count = min(PANEL, args.outputs - panel * PANEL)
        bias = args.bias and address_of(floats(args.bias) + (expert * args.outputs + panel * PANEL))
        multiply_panel(
            matrix, expert * panel_count + panel, next_panel,
            prepared + first * stride, stride, rows,
            to, args.outputs, count, bias, expanded,
        )  # fmt: skip

    for task in tasks(launch, 2, busy_count if args.largest_rank else 0):
        expert = busy[task]
        line = starts[expert]
        while line < starts[expert + 1]:
            end = _end_of_run(tables, line, starts[expert + 1])
            expand(
                integers(tables[line]) + term_offset, expert, args.adapter_kind, 0,
                (args.outputs, args.outputs, args.outputs),
                shrunk + line * shrunk_stride, shrunk_stride, end - line,
                floats(args.out) + line * args.outputs, args.outputs,
            )  # fmt: skip
            line = end
