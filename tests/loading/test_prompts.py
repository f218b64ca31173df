"""What the model is really given: templates, chats, one BOS, and cuts."""

import shutil

import pytest

from serve_app import EndpointHandler
from serve_app.errors import RequestError
from tests.support import tiny

LONG = "alpha " + "the river " * 100 + "omega"
HELLO = [{"role": "user", "content": "hi"}]


def seen(model, inputs, parameters=None, **settings):
    payload = {"inputs": inputs, "decoder_input_details": True, "max_new_tokens": 1}
    with EndpointHandler(model, engine="padded", **settings) as handler:
        [reply] = handler({**payload, "parameters": parameters})
    return [token["text"] for token in reply["details"]["prefill"]]


@pytest.mark.parametrize(
    ("inputs", "settings", "expected"),
    [
        ("<s>hi", {}, "<s>hi"),
        ("{inputs} {0} {", {"prompt_template": "Q: {inputs}!"}, "<s>Q: {inputs} {0} {!"),
        ({"a": "{b}", "b": 7}, {"prompt_template": '{"x": {a}} {b}'}, '<s>{"x": {b}} 7'),
        (HELLO, {}, "<s>[user] hi\n[assistant] "),
        ("{{ 1 }}", {"text_as_chat": True}, "<s>[user] {{ 1 }}\n[assistant] "),
        (HELLO, {"system_prompt": "be brief"}, "<s>[system] be brief\n[user] hi\n[assistant] "),
        (HELLO, {"chat_template": "U:{{ messages[0].content }}"}, "U:hi"),
        ([*HELLO, {"role": "assistant", "content": "well"}], {}, "<s>[user] hi\n[assistant] well"),
    ],
)
def test_the_prompt(base, inputs, settings, expected):
    assert "".join(seen(base, inputs, **settings)) == expected


@pytest.mark.parametrize(
    ("parameters", "settings", "kept", "lost"),
    [
        (None, {"max_input_tokens": 40}, "alpha", "omega"),
        (None, {"max_input_tokens": 40, "truncation_side": "left"}, "omega", "alpha"),
        ({"truncate": 40}, {}, "omega", "alpha"),
    ],
)
def test_a_cut_spares_the_template(base, parameters, settings, kept, lost):
    pieces = seen(base, LONG, parameters, prompt_template="Q: {inputs}\nAnswer:", **settings)
    text = "".join(pieces)
    assert (len(pieces), kept in text, lost in text) == (40, True, False)
    assert text.startswith("<s>Q:")
    assert text.endswith("\nAnswer:")


def test_an_adapters_chat_template_wins(tmp_path, adapters):
    shutil.copytree(adapters["one"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("own {{ messages[0].content }}")
    assert "".join(seen(tmp_path, HELLO)) == "own hi"
    assert "".join(seen(tmp_path, HELLO, {"adapter_id": "base"})).startswith("<s>[user]")


def test_a_chat_without_a_template_is_refused(tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        seen(tiny.save_model(tmp_path, "t5"), HELLO)


def test_missing_fields_are_named(base):
    with pytest.raises(RequestError, match="fields context, question, but got text"):
        seen(base, "hi", prompt_template="{context} {question}")


def test_defaults_are_overridden_key_by_key(tmp_path, base, references):
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(
        '{"repetition_penalty": 5, "max_new_tokens": 3}'
    )
    with EndpointHandler(
        tmp_path, generation={"max_new_tokens": 30, "return_full_text": True}
    ) as h:
        plain = h({"inputs": "one"})
        changed = h({"inputs": "one", "parameters": {"repetition_penalty": 1}})
    reference = references["base"]
    assert plain == [{"generated_text": "one" + reference.text("one", 30, repetition_penalty=5.0)}]
    assert changed == [{"generated_text": "one" + reference.text("one", 30)}] != plain
