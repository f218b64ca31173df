"""Drive an engine directly, with nothing installed but torch, transformers and peft."""

import uuid
from functools import cache

from serve_app.adapters.adapter import base_adapter
from serve_app.adapters.peft.lowering import lower, whole_model
from serve_app.engine.assembly import continuous_engine
from serve_app.engine.continuous.engine import ContinuousEngine
from serve_app.engine.model.runner import BatchedModel
from serve_app.engine.tasks.detokenize import StopScanner, Vocabulary
from serve_app.engine.tasks.generate import Generate
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.sampling import Sampler
from serve_app.engine.tasks.score import PromptScores
from serve_app.events import Failure, Start
from serve_app.messages import Options
from tests.support import tiny


def adapter_of(model, base, formulas=True):
    """A PEFT model as an Adapter of `base`. A plain model is the base itself."""
    if not hasattr(model, "peft_config"):
        return base_adapter(base)
    return lower(whole_model(model, uuid.uuid4().hex), base, formulas=formulas)


@cache
def _vocabulary():
    return Vocabulary(tiny.make_tokenizer())


def make_row(adapter, prompt, count, **options):
    options = Options(max_new_tokens=count, **options)
    task = Generate(
        options=options,
        sampler=Sampler(options, prompt, adapter.vocabulary_size),
        scores=PromptScores(prompt, options, _vocabulary()),
        eos_ids=frozenset(),
        vocabulary=_vocabulary(),
        detokenizer=_vocabulary().detokenizer(),
        stops=StopScanner((), False),
    )
    start = Start("", len(prompt), None)
    return Row(id=uuid.uuid4().hex, adapter=adapter, prompt=prompt, task=task, start=start)


def started(base, options, *candidates, proofs=None):
    """A continuous engine on the first of these kernels that matches, or on the fastest."""
    engine = continuous_engine(base, options, candidates, proofs)
    engine.start()
    return engine


def finish(engine, rows):
    """Each row's new tokens."""
    for row in rows:
        engine.add(row)
    while not all(row.finished for row in rows):
        for event in engine.step():
            if isinstance(event, Failure):
                raise event.error
    return [row.task.answer for row in rows]


def unchecked(base, options, make_kernels):
    """The same without the probe, which is slow in Triton's interpreter."""
    engine = ContinuousEngine(BatchedModel(base, make_kernels(base)), options)
    engine.start()
    return engine
