"""Which adapters can be added up."""

from serve_app.adapters.adapter import Adapter
from serve_app.engine.kernels.weights import PackedAdapter


def why_not_additive(adapter: Adapter) -> str | None:
    """A phrase that can follow 'because', unless all that it does is add low-rank terms."""
    if not isinstance(adapter, PackedAdapter) or adapter.layers:
        return "it runs in PEFT's own layers"
    if adapter.virtual_tokens:
        return "it has virtual tokens"
    if adapter.invocation:
        return "it acts only after its invocation"
    if any(len(change.ids) for change in (adapter.embedding, adapter.head) if change):
        return "it replaces the embeddings of some tokens"
    parts = (part for t in adapter.terms.values() for part in (t.scale_in, t.scale_out, t.shift))
    if adapter.linears or adapter.norms or any(part is not None for part in parts):
        return "it scales or shifts a layer's values, as DoRA, IA3, a trained norm or a bias does"
    return None
