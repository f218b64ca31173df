"""Drive an engine directly, with nothing installed but torch, transformers and peft."""

import uuid
from functools import cache

from serve_app.adapters.peft.lowering import base_adapter, lower, whole_model
from serve_app.engine.tasks.detokenize import Detokenizer, StopScanner, Vocabulary
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.sampling import Sampler
from serve_app.messages import Failure, Options, Start
from tests.support import tiny


def adapter_of(model, base, formulas=True):
    """A PEFT model as an Adapter of `base`. A plain model is the base itself."""
    if not hasattr(model, "peft_config"):
        return base_adapter(base)
    return lower(whole_model(model, uuid.uuid4().hex), base, formulas)


@cache
def _vocabulary():
    return Vocabulary(tiny.make_tokenizer())


def make_row(adapter, prompt, count, **options):
    options = Options(max_new_tokens=count, **options)
    return Row(
        uuid.uuid4().hex,
        adapter,
        prompt,
        options,
        Start("", len(prompt), None),
        Sampler(options, prompt, adapter.vocabulary_size),
        frozenset(),
        _vocabulary(),
        Detokenizer(_vocabulary()),
        StopScanner((), False),
    )


def finish(engine, rows):
    """Each row's new tokens."""
    for row in rows:
        engine.add(row)
    while not all(row.finished for row in rows):
        for event in engine.step():
            if isinstance(event, Failure):
                raise event.error
    return [row.answer for row in rows]
