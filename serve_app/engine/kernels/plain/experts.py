"""The experts' products in plain PyTorch: one for each expert, and two for each adapter on it."""

from itertools import pairwise

from torch import Tensor
from torch.nn.functional import linear as matrix_product

from serve_app.engine.kernels.weights import ExpertLinear, ExpertWeights
from serve_app.engine.model.batch import Batch
from serve_app.engine.model.routing import Routing


def project(x: Tensor, linear: ExpertLinear, routing: Routing, batch: Batch) -> Tensor:
    weights = linear.weights
    if not isinstance(weights, ExpertWeights):
        raise TypeError("only the kernels that packed these weights can read them")
    adapters = {adapter.table.data_ptr(): adapter for adapter in batch.adapters}
    tables = routing.adapter_tables.tolist()
    out = x.new_empty(len(x), linear.widths[0])
    for expert, (start, end) in enumerate(pairwise(routing.starts.tolist())):
        if start == end:
            continue
        bias = None if weights.bias is None else weights.bias[expert]
        out[start:end] = matrix_product(x[start:end], weights.weight[expert], bias)
        for table in set(tables[start:end]):
            term = adapters[table].terms.get(linear.index)
            if term and term.a is not None and term.bs[0] is not None:
                lines = [line for line in range(start, end) if tables[line] == table]
                out[lines] += x[lines] @ term.a[expert] @ term.bs[0][expert]
    return out
