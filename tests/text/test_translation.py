"""An encoder-decoder is told its languages, cut and decoded as its tokenizer would have it."""

import string

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app import EndpointHandler
from serve_app.engine.tasks.detokenize import SpaceCleaner, Vocabulary
from serve_app.errors import RequestError
from tests.support import tiny

CODES = ["eng_Latn", "ita_Latn", "deu_Latn"]


def ids_of(handler, text, **parameters):
    [reply] = handler({"inputs": text, "max_new_tokens": 6, "details": True, **parameters})
    return [token["id"] for token in reply["details"]["tokens"]]


@pytest.fixture(scope="module")
def nllb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translation") / "nllb"
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    tokenizer = hf.NllbTokenizer({p: i for i, p in enumerate(pieces)}, extra_special_tokens=CODES)
    sizes = {"layers": 1, "ffn_dim": 48, "attention_heads": 2}
    sizes = {f"{side}_{key}": n for key, n in sizes.items() for side in ("encoder", "decoder")}
    config = hf.M2M100Config(
        vocab_size=len(tokenizer), d_model=32, init_std=0.5, tie_word_embeddings=False, **sizes
    )
    torch.manual_seed(0)
    hf.M2M100ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, tiny.save_adapter(folder.parent / "mine", folder)


def test_language_codes(nllb):
    reference = tiny.Reference(*nllb)
    usual = reference.tokens("il fiume", 6)
    german = reference.tokenizer.convert_tokens_to_ids("deu_Latn")
    with EndpointHandler(nllb[1]) as handler:
        languages = {"src_lang": "ita_Latn", "tgt_lang": "deu_Latn"}
        body = {"inputs": "il fiume", "decoder_input_details": True, **languages}
        prompt = [token["id"] for token in handler(body)[0]["details"]["prefill"]]
        answer = ids_of(handler, "il fiume", **languages)
        assert ids_of(handler, "il fiume") == usual
        with pytest.raises(RequestError, match="no language 'deu_latn'. Did you mean 'deu_Latn'"):
            ids_of(handler, "a", tgt_lang="deu_latn")
    reference.tokenizer.src_lang = "ita_Latn"
    assert prompt == reference.tokenizer.encode("il fiume")
    assert answer == reference.tokens("il fiume", 6, forced_bos_token_id=german)


def test_an_adapters_own_first_token(tmp_path, nllb):
    base, mine = nllb
    folder = tiny.save_adapter(tmp_path / "italian", base)
    hf.GenerationConfig(decoder_start_token_id=20).save_pretrained(folder)
    reference = tiny.Reference(base, mine)
    expected = reference.tokens("the river", 6, decoder_start_token_id=20)
    assert expected != reference.tokens("the river", 6)
    with EndpointHandler(mine, adapters={"italian": folder}) as handler:
        assert ids_of(handler, "the river", adapter_id="italian") == expected
        assert ids_of(handler, "the river") == reference.tokens("the river", 6)


def test_t5_gets_its_tasks_prefix_and_keeps_it_when_it_is_cut(tmp_path):
    tasks = {"translation_en_to_fr": {"prefix": "to French: "}}
    reference = tiny.Reference(tiny.save_model(tmp_path, "t5", task_specific_params=tasks))
    ids = reference.tokenizer.encode("to French: the river")

    def prompt(text, **parameters):
        body = {"inputs": text, "decoder_input_details": True, "max_new_tokens": 1, **parameters}
        return [token["id"] for token in handler(body)[0]["details"]["prefill"]]

    with EndpointHandler(tmp_path, max_total_tokens=32) as handler:
        assert prompt("the river", src_lang="en", tgt_lang="fr") == ids
        assert prompt("to French: the river", tgt_lang="fr") == ids
        assert prompt("to French: the river" + " one" * 99, truncate=len(ids)) == ids
        cut = prompt("to French: the river" + " one" * 99, truncation="longest_first")
        assert (cut[: len(ids)], len(cut)) == (ids, 32)
        with pytest.raises(RequestError, match="no such pair of languages. It has en to fr"):
            prompt("the river", src_lang="en", tgt_lang="de")


def test_a_decoder_refuses_languages(base):
    with EndpointHandler(base) as handler, pytest.raises(RequestError, match="in the prompt"):
        ids_of(handler, "the river", src_lang="en", tgt_lang="fr")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.lists(st.sampled_from([" ", " ", *".,'nts", "ve", "n't"])).map("".join)))
def test_spaces_are_cleaned_alike_however_the_text_is_split(pieces):
    tokenizer = tiny.make_tokenizer()
    cleaner = SpaceCleaner(Vocabulary(tokenizer))
    cleaned = "".join(map(cleaner.push, pieces)) + cleaner.push("", last=True)
    assert cleaned == tokenizer.clean_up_tokenization("".join(pieces))


@pytest.mark.hub
def test_t5_small_from_the_hub():
    name = "google-t5/t5-small"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    text = (
        "summarize: The city council approved the budget on Monday after a long debate. The mayor "
        "said that schools would get more money next year. Critics say that taxes will rise, and "
        "that roads need repair."
    )
    ids = tiny.generate(model, tokenizer.encode(text), 24)
    expected = tokenizer.decode(ids, skip_special_tokens=True)
    raw = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert expected != raw
    with EndpointHandler(name, generation={"max_new_tokens": 24}) as handler:
        assert handler({"inputs": text})[0]["summary_text"] == expected
        unclean = {"clean_up_tokenization_spaces": False}
        assert handler({"inputs": text, "parameters": unclean})[0]["summary_text"] == raw
        french = {"src_lang": "en", "tgt_lang": "fr"}
        [reply] = handler({"inputs": "The house is wonderful.", "parameters": french})
        assert reply["translation_text"] == "La maison est merveilleuse."
