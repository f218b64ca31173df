"""Drive an engine directly, with nothing installed but torch, transformers and peft."""

import uuid
from functools import cache

from peft.tuners.lora import LoraLayer

from serve_app.artifacts.plain_lora import LowRank
from serve_app.engine.row import Row, Weights
from serve_app.engine.sampling import Sampler
from serve_app.engine.text import Vocabulary
from serve_app.messages import Failure, Options, Start
from tests.support import tiny


def weights_of(model, adapter="default"):
    """The LoRA terms inside a PEFT model, or none if it is a plain one."""
    lora = {
        name.removeprefix("base_model.model."): LowRank(
            layer.lora_A[adapter].weight.detach(),
            layer.lora_B[adapter].weight.detach(),
            layer.scaling[adapter],
        )
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
    }
    return Weights(uuid.uuid4().hex, lora)


@cache
def _vocabulary():
    return Vocabulary(tiny.make_tokenizer())


def make_row(weights, prompt, count):
    options = Options(max_new_tokens=count)
    return Row(
        uuid.uuid4().hex,
        weights,
        prompt,
        options,
        Start("", len(prompt), None),
        sampler=Sampler(options, ()),
        vocabulary=_vocabulary(),
        eos_ids=frozenset(),
    )


def finish(engine, rows):
    """Each row's new tokens."""
    for row in rows:
        engine.add(row)
    while engine.running or engine.waiting:
        for event in engine.step():
            if isinstance(event, Failure):
                raise event.error
    return [row.tokens[len(row.prompt) :] for row in rows]
