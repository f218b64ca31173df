"""Refuse an option that the row's task has no use for: dropping it would hide a mistake."""

from serve_app.errors import RequestError
from serve_app.messages import Options, Task

_SCORING: tuple[Task, ...] = ("classify", "rerank")
_PROMPTED: tuple[Task, ...] = ("embed", *_SCORING)
_TASKS_THAT_TAKE: dict[str, tuple[Task, ...]] = {
    "top_k": ("generate", "transcribe", "extract", *_SCORING),
    "function_to_apply": _SCORING,
    "max_tokens_per_doc": _SCORING,
    "prompt_name": _PROMPTED,
    "input_type": _PROMPTED,
    "instruction": _PROMPTED,
    "normalize": ("embed",),
    "dimensions": ("embed",),
    "aggregation_strategy": ("tag",),
    "ignore_labels": ("tag",),
    "stride": ("tag", "extract"),
    **dict.fromkeys(("max_seq_len", "max_answer_len", "max_question_len"), ("extract",)),
    **dict.fromkeys(("handle_impossible_answer", "align_to_words"), ("extract",)),
    **dict.fromkeys(("language", "speech_task", "timestamps"), ("transcribe",)),
}
"""The other options are every task's, or make a row one that generates."""
_IN_A_REQUEST = {"instruction": "prompt", "function_to_apply": "function_to_apply or raw_scores"}


def refuse_other_tasks_options(options: Options, task: Task, kind: str) -> None:
    """`kind` is what a model of that task is called."""
    for option, tasks in _TASKS_THAT_TAKE.items():
        if getattr(options, option) is not None and task not in tasks:
            name = _IN_A_REQUEST.get(option, option)
            raise RequestError(f"{name} has no meaning for {kind}. Leave it out.", field=option)
