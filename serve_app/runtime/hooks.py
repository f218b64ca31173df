"""The operator's own functions: `before` for each text sent, and `after` for each answer."""

import inspect
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from serve_app.errors import Fault, LoadError, RequestError, for_the_log, summary
from serve_app.events import Extracted, Output, Result, Tagged, Token, Transcript, Update
from serve_app.files.python_file import import_file
from serve_app.messages import Audio, Chat, Pair, Prompt, RowSpec, ToolCall

logger = logging.getLogger(__name__)

_NAMES = ("before", "after")
_NO_TEXT = ("role", "type", "tool_call_id", "reasoning_effort", "verbosity")


class Hooks:
    """Without a file, they change nothing. Several threads may call them at once."""

    def __init__(self, file: str | None) -> None:
        self._functions = _read(file) if file else {}
        self.has_after = "after" in self._functions

    def before(self, spec: RowSpec) -> RowSpec:
        if "before" not in self._functions:
            return spec
        instruction = self._texts_in(spec.options.instruction, "before")
        options = replace(spec.options, instruction=instruction)
        return replace(spec, prompt=self._prompt(spec.prompt), options=options)

    def after(self, outputs: Sequence[Output]) -> list[Output]:
        """`outputs` are all those of one row."""
        match outputs:
            case [Tagged() as tagged]:
                return [replace(tagged, entities=self._spans(tagged.entities, "word"))]
            case [Extracted() as extracted]:
                return [replace(extracted, answers=self._spans(extracted.answers, "answer"))]
            case [Update(), *_]:
                return [
                    each for answer in Result.of_rows([outputs]) for each in self._answer(answer)
                ]
        return list(outputs)

    def _prompt(self, prompt: Prompt) -> Prompt:
        match prompt:
            case str():
                return self._call("before", prompt)
            case dict():
                return {name: self._call("before", text) for name, text in prompt.items()}
            case Pair(first, second):
                return Pair(self._call("before", first), self._call("before", second))
            case Audio():
                return replace(prompt, earlier_text=self._call("before", prompt.earlier_text))
            case Chat(messages):
                arguments = self._fields(prompt.template_arguments)
                changed = list(map(self._fields, messages))
                return replace(prompt, messages=changed, template_arguments=arguments)
        raise RequestError("This server's hooks read text, so send no token ids.", field="prompt")

    def _fields(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A message, a part of one, or a template's arguments."""
        changed = dict(values)
        for key, value in values.items():
            if key == "content" and not isinstance(value, str):
                changed[key] = list(map(self._fields, value))
            elif key == "tool_calls":
                changed[key] = [
                    each | {"function": self._function(each["function"])} for each in value
                ]
            elif key not in _NO_TEXT and not (key == "name" and values.get("role") == "tool"):
                changed[key] = self._texts_in(value, "before")
        return changed

    def _function(self, function: Mapping[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": self._texts_in(function["arguments"], "before")}

    def _texts_in(self, value: Any, hook: str) -> Any:
        match value:
            case str():
                return self._call(hook, value)
            case list():
                return [self._texts_in(each, hook) for each in value]
            case dict():
                return {key: self._texts_in(each, hook) for key, each in value.items()}
        return value

    def _tool_call(self, call: ToolCall) -> ToolCall:
        """The hook sees each text in the arguments, so that they stay JSON."""
        arguments = json.loads(call.arguments)
        changed = self._texts_in(arguments, "after")
        if changed == arguments:
            return call
        return replace(call, arguments=json.dumps(changed, ensure_ascii=False))

    def _spans(self, spans: Sequence[Mapping[str, Any]], key: str) -> list[Mapping[str, Any]]:
        return [{**each, key: self._call("after", each[key])} for each in spans]

    def _answer(self, answer: Result) -> list[Update]:
        """If anything changes, the last token carries it all, and no token shows what it was."""
        updates = answer.updates
        calls = [call for each in updates for call in each.tool_calls]
        whole = replace(
            updates[-1],
            text=answer.text,
            reasoning="".join(each.reasoning for each in updates),
            tool_calls=calls,
        )
        changed = replace(
            whole,
            text=self._call("after", whole.text),
            reasoning=self._call("after", whole.reasoning),
            tool_calls=list(map(self._tool_call, calls)),
        )
        if changed == whole:
            return updates
        if answer.start.prompt_ids:
            message = "return_token_ids: a hook has changed this answer, so it has no token ids."
            raise RequestError(message, field="return_token_ids")
        blanks = [
            replace(
                each,
                token=Token(0, "", logprob=each.token.logprob),
                text="",
                reasoning="",
                tool_calls=(),
            )
            for each in updates
        ]
        token = replace(blanks[-1].token, text=changed.text)
        transcript = changed.transcript and self._transcript(changed.transcript)
        return [*blanks[:-1], replace(changed, token=token, transcript=transcript)]

    def _transcript(self, transcript: Transcript) -> Transcript:
        """Single words are dropped, since a hook could not tell what they are part of."""
        segments = [
            replace(each, text=self._call("after", each.text), tokens=())
            for each in transcript.segments
        ]
        return replace(transcript, segments=segments, words=())

    def _call(self, name: str, text: str) -> str:
        if not text:
            return text
        try:
            changed = self._functions[name](text)
        except RequestError as error:  # no other process could unpickle a class of the hook's own
            raise RequestError(str(error), error.fault, error.field, error.code) from None
        except (Exception, SystemExit) as error:
            logger.error("The hook `%s` raised %s", name, for_the_log(error))
            message = f"The hook `{name}` raised {type(error).__name__}."
            raise RequestError(message, Fault.GENERATION) from None
        if not isinstance(changed, str):
            message = f"The hook `{name}` must return text, and returned {type(changed).__name__}."
            raise RequestError(message, Fault.GENERATION)
        return changed


def _read(file: str) -> dict[str, Callable[[str], object]]:
    try:
        module = import_file(file)
    except Exception as error:
        raise LoadError(f"`hooks`: {file} cannot be imported. {summary(error)}") from error
    functions = {name: getattr(module, name) for name in _NAMES if hasattr(module, name)}
    if not functions:
        raise LoadError(f"`hooks`: {file} has neither `before(text)` nor `after(text)`.")
    for name, function in functions.items():
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise LoadError(f"`hooks`: `{name}` in {file} must be a plain function, and not async.")
    return functions
