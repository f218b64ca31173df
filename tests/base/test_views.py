import torch

from serve_app.base.views import CopyOnWrite, make_view


def test_new_tensors_are_not_taken_for_a_weight_that_has_moved():
    """From the second pass on, a write frees the weight's old memory for others to use."""
    base = torch.nn.Linear(64, 64, bias=False).requires_grad_(False)
    base.weight.zero_()
    view = make_view(base)
    for passes in range(1, 50):
        with CopyOnWrite(view):
            view.weight.add_(1)
            for scratch in [torch.empty(64, 64) for _ in range(20)]:
                scratch.fill_(-1)
        assert (view.weight.unique().tolist(), base.weight.any()) == ([passes], False)
