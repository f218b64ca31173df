"""transformers' own beam search, on one row. Its task scores the tokens and ends the beams."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from serve_app.engine.padded.padding import plain_generate
from serve_app.engine.tasks.beams import Beam, BeamSearch
from serve_app.engine.tasks.row import Row
from serve_app.errors import Fault, RequestError
from serve_app.events import Event

_Tokens = tuple[int, ...]


def search_with_generate(
    model: Any, inputs: dict[str, Tensor], row: Row, pause: Callable[[], None]
) -> list[Event]:
    """`pause` is called after each token."""
    task = cast(BeamSearch, row.task)
    options = task.options
    if task.is_sampled:  # `generate` would draw from the process's random numbers
        message = "num_beams: the padded engine does not sample beams. Set `do_sample: false`."
        raise RequestError(message, field="num_beams")
    beams: dict[_Tokens, Beam] = {(): task.root}
    logprobs: dict[_Tokens, Tensor] = {}
    ended: set[_Tokens] = set()
    start = 0

    def score(ids: Tensor, lines: Tensor) -> Tensor:
        nonlocal start
        if not logprobs:
            start = ids.shape[1]
        answers = list(map(tuple, ids[:, start:].tolist()))
        logprobs.clear()
        logprobs.update(zip(answers, lines, strict=True))
        return task.scores([beams[answer] for answer in answers], lines)

    def end(ids: Tensor, _: object) -> Tensor:
        answers = list(map(tuple, ids[:, start:].tolist()))
        for answer in answers:
            parent = beams[answer[:-1]]
            beams[answer] = task.extended(parent, answer[-1], logprobs[answer[:-1]])
            if row.cancelled or task.ends(parent, answer[-1]):
                ended.add(answer)
        pause()
        return torch.tensor([answer in ended for answer in answers], device=ids.device)

    config = GenerationConfig(
        num_beams=task.beam_count,
        num_return_sequences=options.num_return_sequences,
        length_penalty=options.length_penalty,
        early_stopping=options.early_stopping,
        max_new_tokens=options.max_new_tokens,
        eos_token_id=sorted(task.eos_ids) or None,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    output = plain_generate(model)(
        **inputs,
        generation_config=config,
        logits_processor=LogitsProcessorList([score]),
        stopping_criteria=StoppingCriteriaList([end]),
    )
    if row.cancelled:
        return [row.cancel()]
    finished = []
    for ids, total in zip(output.sequences.tolist(), output.sequences_scores.tolist(), strict=True):
        openings = (tuple(ids[start:stop]) for stop in range(start + 1, len(ids) + 1))
        whole = next((each for each in openings if each in ended), None)
        if whole:
            finished.append((total, beams[whole]))
    if not finished:
        raise RequestError("No beam can go on, since every token is ruled out.", Fault.GENERATION)
    return task.finish(row, finished)
