"""A row as the scheduler sees it: its tokens, and how many of them are in the KV cache."""

from copy import copy
from dataclasses import dataclass, field, replace

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.cache.blocks import BLOCK_SIZE, Sharing, blocks_for, chain_key
from serve_app.engine.encoder.source import Source
from serve_app.engine.images.spans import Span, overlapping

MOST_SCORED = 256
"""Prompt tokens of one row that have logits at once, so that these do not grow with the prompt."""
NO_STATE = -1
"""In place of a slot: the zeros that a row starts from."""
_NEVER = 2**62


@dataclass(kw_only=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence that run in one step. It is plain data."""

    adapter: str
    """The digest of the one that they run on."""
    tokens: list[int]
    late_token: int | None = None
    """If the device was still choosing the last of them: its place among the late tokens."""
    start: int
    """The position of the first token. Virtual tokens count."""
    slot: int
    """The sequence's line of the block tables."""
    blocks: list[int]
    known_blocks: int = 0
    """How many of `blocks` that line holds already."""
    window_blocks: list[int] = field(default_factory=list)
    """The same as `blocks`, for layers with a window. Those behind it are no longer its own."""
    state: int = NO_STATE
    """The slot with the recurrent state before the first token."""
    saves: dict[int, int] = field(default_factory=dict)
    """The slots to save that state in, by the number of tokens that it has then seen."""
    is_long: bool = False
    """Whether LongRoPE gives it the long factors."""
    spans: tuple[Span, ...] = ()
    """Those of its whole sequence."""
    source: Source | None = None
    """If it is set, the chunk is the encoder's pass over it."""
    source_blocks: list[int] = field(default_factory=list)
    source_length: int = 0
    """Where cross-attention's keys and values are, and of how many tokens."""
    aligns: bool = False
    """Whether its outputs are the weights of cross-attention, in place of hidden states."""
    outputs: int
    """How many of its tokens, counted from the last, need their hidden states."""
    scores: int = 0
    """How many of those, counted from the first, only score the prompt's next token."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def reaches_last_token(self) -> bool:
        return self.outputs > self.scores

    @property
    def tables(self) -> tuple[list[int], list[int]]:
        return self.blocks, self.source_blocks or self.window_blocks


Work = dict["Sequence", Chunk]
"""What runs in one step."""


class Sequence:
    def __init__(
        self,
        adapter: LoweredAdapter,
        prompt: list[int],
        request_id: str = "",
        scored: int = 0,
        sharing: Sharing | None = None,
        long_after: int | None = None,
        spans: tuple[Span, ...] = (),
        source: Source | None = None,
    ) -> None:
        """The last `scored` tokens of the prompt need their log probabilities.

        With a `source`, `prompt` is the decoder's, and is empty if there is no decoder.
        """
        self.adapter = adapter
        self.lead = self
        self.beams = [self]
        """A row's first sequence leads. It has them all, in the order of its task's beams."""
        self.has_branched = False
        self.room_to_resume = 0
        """The blocks that its beams had of their own when they were preempted."""
        self.source = source
        self.source_is_pending = source is not None
        self.source_blocks: list[int] = []
        self.aligns = False
        # Trained embeddings go before the encoder's tokens, and a trained prefix never does.
        before_the_source = adapter.virtual_tokens if source and adapter.prefix is None else 0
        self.source_tokens = [0] * before_the_source + source.tokens if source else []
        self.needed_source_blocks = blocks_for(len(self.source_tokens)) if prompt else 0
        self._virtual = [0] * (adapter.virtual_tokens - before_the_source)
        self._prompt = prompt
        self.request_id = request_id
        self.key = ""
        self.priority = 0
        self.outranked = 0
        """How many sequences of a higher priority were admitted while it was next in its own."""
        self.spans = spans
        self._whole_spans = [span for span in spans if span.sees_ahead]
        self.overshoot = max((span.end - span.start for span in self._whole_spans), default=0)
        """By how many tokens a chunk may be longer than was asked for, to end with its image."""
        self.overtaken = 0
        """How many sequences were admitted while this one did not fit."""
        self.began_at = 0.0
        self.reused = 0
        """How many of its tokens it found in the cache."""
        self.tokens = self._virtual + prompt
        """Virtual tokens take positions and cache slots like any other. Their ids are not read."""
        self.scoring = range(len(self.tokens) - 1 - scored, len(self.tokens) - 1)
        """The positions whose logits are still to score a token."""
        self.draft: list[int] = []
        """Guesses at the tokens after the last one. The next step verifies them."""
        self.late_token: int | None = None
        """As in its Chunk. While it is set, the last of `tokens` only holds a place."""
        self.slot = 0
        self.blocks: list[int] = []
        self.known_blocks = 0
        self.computed = 0
        """How many tokens have their keys and values in `blocks`."""
        self.window_blocks: list[int] = []
        self.state = NO_STATE
        self.saves: dict[int, int] = {}
        """These three are as in its Chunk."""
        self.checkpoints: set[int] = set()
        """Block edges that other rows are likely to go on from, with its state and window."""
        self._long_after = long_after or _NEVER
        self.is_long = len(self.tokens) > self._long_after
        self._sharing = sharing or Sharing()
        self._adapter_start = _last_match(prompt, adapter.invocation)
        self.block_keys: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def known_tokens(self) -> int:
        return len(self.tokens) - (self.late_token is not None)

    @property
    def needed_blocks(self) -> int:
        return blocks_for(len(self.tokens) + len(self.draft))

    @property
    def has_outgrown_its_keys(self) -> bool:
        return not self.is_long and len(self.tokens) > self._long_after

    def add_beams(self, count: int) -> None:
        """They are idle until the lead branches."""
        for _ in range(count):
            beam = copy(self)
            beam.source = None
            beam.source_is_pending = False
            beam.needed_source_blocks = 0
            beam.source_blocks = []
            beam.blocks = []
            beam.window_blocks = []
            beam.saves = {}
            beam.scoring = range(0)
            beam.become_idle()
            self.beams.append(beam)

    def become_idle(self) -> None:
        """Call it while it has no blocks, as each of the next three."""
        self.tokens = []
        self.checkpoints = set()
        self.block_keys = []

    def continue_from(self, parent: "Sequence") -> None:
        self.tokens = list(parent.tokens)
        self.computed = parent.computed
        self.is_long = parent.is_long
        self.block_keys = list(parent.block_keys)

    def begin_again(self, prompt: list[int] | None = None) -> None:
        """With its prompt alone, or with another one."""
        self._prompt = prompt or self._prompt
        self.tokens = self._virtual + self._prompt
        self.has_branched = False
        self.block_keys = []

    def become_long(self) -> None:
        self.is_long = True
        self.block_keys = []

    def trim_draft(self) -> None:
        """Tokens past LongRoPE's limit need other keys than this step has."""
        if not self.is_long:
            self.draft = self.draft[: self._long_after - len(self.tokens)]

    def next_chunk(self, most_tokens: int) -> Chunk:
        """The next tokens to compute. The chunk that reaches the last token carries the draft."""
        if self.source_is_pending:
            return self._source_chunk()
        start = self.computed
        end = start + 1 if self.pending == 1 else self._end_of(most_tokens)
        tokens = self.tokens[start:end]
        scores = 0
        if self.scoring:
            scores = len(range(self.scoring.start, min(end, self.scoring.stop)))
        outputs = scores
        if end == len(self.tokens):
            tokens += self.draft
            outputs += 1 + len(self.draft)
        return Chunk(
            adapter=self.adapter_at(start).digest,
            tokens=tokens,
            late_token=self.late_token if end == len(self.tokens) else None,
            start=start,
            slot=self.slot,
            blocks=self.blocks,
            known_blocks=self.known_blocks,
            state=self.state,
            is_long=self.is_long,
            spans=self.spans,
            source_blocks=self.lead.source_blocks,
            source_length=len(self.source_tokens),
            aligns=self.aligns,
            outputs=outputs,
            scores=scores,
        )

    def with_its_token(self, chunk: Chunk) -> Chunk:
        """The same chunk, now that its late token has been read."""
        if chunk.late_token is None:
            return chunk
        return replace(chunk, tokens=[*chunk.tokens[:-1], self.tokens[-1]], late_token=None)

    def block_key(self, index: int) -> bytes:
        """The name under which the prefix cache knows this sequence's full block `index`."""
        while len(self.block_keys) <= index:
            start = len(self.block_keys) * BLOCK_SIZE
            end = start + BLOCK_SIZE
            # The blocks before an aLoRA's invocation are the base's own, and are shared with it.
            digest = self.adapter_at(end - 1).digest
            scope = self._sharing.scope_of(end - self.adapter.virtual_tokens)
            images = [span.digest for span in overlapping(self.spans, start, end)]
            owner = (digest, self._switch_within(start, end), scope, self.is_long, images)
            previous = self.block_keys[-1] if self.block_keys else b""
            self.block_keys.append(chain_key(previous, owner, self.tokens[start:end]))
        return self.block_keys[index]

    def _end_of(self, most_tokens: int) -> int:
        """Where a chunk of about so many tokens can end."""
        start = self.computed
        end = min(start + most_tokens, len(self.tokens), self._next_edge(start))
        if self.scoring:
            end = min(end, self.scoring.start + MOST_SCORED)
        for span in self._whole_spans:
            if span.start < end < span.end:
                end = span.start if start < span.start else span.end
        return end

    def _source_chunk(self) -> Chunk:
        """It is never cut, since each of its tokens sees all the others."""
        tokens = self.source_tokens
        return Chunk(
            adapter=self.adapter.digest,
            tokens=tokens,
            start=0,
            slot=self.slot,
            blocks=[0] * blocks_for(len(tokens)),
            source=self.source,
            source_blocks=self.source_blocks,
            outputs=0 if self.tokens else len(tokens),
        )

    def _next_edge(self, position: int) -> int:
        """A chunk is computed in one way, so it ends where a prefix ends or an aLoRA starts."""
        if self.adapter.prefix is not None and position < self.adapter.virtual_tokens:
            return self.adapter.virtual_tokens
        if position < self._adapter_start:
            return self._adapter_start
        return _NEVER

    def adapter_at(self, position: int) -> LoweredAdapter:
        if self.adapter.inactive and position < self._adapter_start:
            return self.adapter.inactive
        return self.adapter

    def _switch_within(self, start: int, end: int) -> int:
        """Tells apart blocks of the same tokens in which an aLoRA starts at different places."""
        return self._adapter_start if start < self._adapter_start < end else start


def adapters_of(work: Work) -> dict[str, LoweredAdapter]:
    """By the digests that its chunks name."""
    return {chunk.adapter: sequence.adapter_at(chunk.start) for sequence, chunk in work.items()}


def _last_match(tokens: list[int], wanted: tuple[int, ...]) -> int:
    if not wanted:
        return 0
    starts = reversed(range(len(tokens)))
    return next((at for at in starts if tuple(tokens[at : at + len(wanted)]) == wanted), _NEVER)
