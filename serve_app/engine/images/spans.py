"""A prompt with images is token ids, and spans whose embeddings replace those of their ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from serve_app.base.towers import Towers


@dataclass(frozen=True, eq=False, kw_only=True)
class Span:
    """A run of an image's tokens. One image may have several, as for its tiles."""

    start: int
    embeddings: Tensor  # [tokens, hidden]
    digest: bytes
    """Of all that the language model gets. So it covers the image, and the adapter's towers."""
    positions: Tensor | None = None  # [axes, tokens], where rotary positions have several axes
    shift: int = 0
    """What is added to the rotary positions of the text after it."""
    layer_inputs: Tensor | None = None  # [layers, tokens, hidden], added after the first layers
    sees_ahead: frozenset[str] = frozenset()
    """The kinds of layers in which its tokens all see each other."""

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)

    @property
    def nbytes(self) -> int:
        tensors = (self.embeddings, self.positions, self.layer_inputs)
        return sum(each.nbytes for each in tensors if each is not None)

    def moved(self, tokens: int, shift: int) -> "Span":
        """The same span behind more tokens, whose images have moved positions by `shift`."""
        if self.positions is None:
            return replace(self, start=self.start + tokens)
        return replace(
            self,
            start=self.start + tokens,
            positions=self.positions + tokens + shift,
            shift=self.shift + shift,
        )


@dataclass(frozen=True, kw_only=True)
class PromptImages:
    """The continuous engine takes `spans`. The padded one runs the towers itself."""

    spans: Sequence[Span] = ()
    towers: Towers
    inputs: Mapping[str, Tensor]
    """What the model takes besides ids, such as `pixel_values`."""


def overlapping(spans: Sequence[Span], start: int, end: int) -> list[Span]:
    return [span for span in spans if span.start < end and start < span.end]


def rotary_position(spans: Sequence[Span], position: int) -> int:
    """The rotary position of the text token at this place."""
    shift = next((span.shift for span in reversed(spans) if span.end <= position), 0)
    return position + shift
