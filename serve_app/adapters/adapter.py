"""An adapter as plain data. Nothing that reads it needs to know its PEFT method."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor, device, nn

from serve_app.messages import Activation

Layer = Callable[[Tensor], Tensor]
"""Takes and returns [1, tokens, ...], as the module that it stands in for does."""


@dataclass(frozen=True)
class LinearChange:
    """y = scale_out * (base(scale_in * x) + b @ a @ x) + shift. None leaves a part out."""

    a: Tensor | None = None  # [rank, inputs]
    b: Tensor | None = None  # [outputs, rank]
    scale_in: Tensor | None = None  # [inputs]; never together with `a` and `b`
    scale_out: Tensor | None = None  # [outputs]
    shift: Tensor | None = None  # [outputs]


@dataclass(frozen=True)
class TokenChange:
    """A change to the embedding or the head: `rows` replace those of `ids`, then b @ a is added."""

    ids: Tensor  # [changed tokens], ascending; they include every added token
    rows: Tensor  # [changed tokens, hidden]
    bias: Tensor | None = None  # [changed tokens]
    a: Tensor | None = None  # [rank, hidden]
    b: Tensor | None = None  # [vocabulary, rank]


@dataclass(frozen=True)
class Classifier:
    """A head that gives a logit for each label, in place of one for each token."""

    weight: Tensor  # [labels, hidden], in float32
    bias: Tensor | None
    labels: tuple[str, ...]
    activation: Activation
    pad_id: int | None
    """transformers classifies at the last token that is not this one."""

    def to(self, where: device) -> "Classifier":
        bias = None if self.bias is None else self.bias.to(where)
        return replace(self, weight=self.weight.to(where), bias=bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.float(), self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class Adapter:
    """What a row runs on. The base model is the adapter that changes nothing."""

    digest: str
    """Two adapters with the same digest compute the same thing."""
    vocabulary_size: int
    linears: Mapping[str, LinearChange] = field(default_factory=dict)
    norms: Mapping[str, nn.Module] = field(default_factory=dict)
    """Its own copies of norms, which differ from the base's only in their weights."""
    layers: Mapping[str, Layer] = field(default_factory=dict)
    """PEFT's own layers. Each is called on this adapter's tokens in place of the base's module."""
    embedding: TokenChange | None = None
    head: TokenChange | None = None
    classifier: Classifier | None = None
    virtual_tokens: int = 0
    """How many positions come before the prompt. `prompt` or `prefix` fills them."""
    prompt: Tensor | None = None  # [virtual tokens, hidden]
    prefix: Tensor | None = None  # [virtual tokens, layers, key and value, kv heads * head size]
    invocation: tuple[int, ...] = ()
    """aLoRA acts from the last place where the prompt holds these tokens."""
    inactive: "Adapter | None" = None
    """What the tokens before `invocation` run on."""
    task_count: int = 0
    """Poly and multitask prompt tuning have tasks, of which a request's `task_id` picks one."""
    tasks: tuple["Adapter", ...] = ()
    """Once lowered, each task is an adapter of its own."""
    model: nn.Module | None = None
    """The whole model, for the padded engine."""

    def for_task(self, task_id: int | None) -> "Adapter":
        return self.tasks[task_id or 0] if self.tasks else self

    def with_classifier(self, classifier: Classifier | None) -> "Adapter":
        tasks = tuple(task.with_classifier(classifier) for task in self.tasks)
        return replace(self, classifier=classifier, tasks=tasks)

    def tensors(self) -> Iterator[Tensor]:
        """Everything that is copied to the device while its rows run."""
        for part in (*self.linears.values(), self.embedding, self.head, self.classifier, self):
            values = vars(part).values() if part else ()
            yield from (value for value in values if isinstance(value, Tensor))
