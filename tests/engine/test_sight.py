"""Answers about images are those of transformers' processor and PEFT's model."""

import copy
import io
import json

import PIL.Image
import pytest
import torch
import transformers as hf
from typer.testing import CliRunner

from serve_app import EndpointHandler
from serve_app.cli import app
from serve_app.engine.images.reader import ImageReader
from serve_app.errors import RequestError
from serve_app.files.images import Picture
from serve_app.files.locate import fetch
from serve_app.files.resolve import resolve
from serve_app.protocols.native import NativeExchange
from serve_app.ranks.leader import Leader
from serve_app.runtime import image_memory, served_model
from serve_app.settings import parse_settings
from serve_app.text.images import ImageProcessor
from tests.support import sight, tiny
from tests.support.hosting import GPUS
from tests.support.sight import picture, question

CHATS = [
    question("what is\n", picture(0), " in the garden?"),
    question(picture(1, (24, 56)), picture(2), tiny.PROMPTS[1], picture(0)),
    question("no image at all"),
]


def serving(folder, **settings):
    return EndpointHandler(folder, **{"num_gpus": GPUS, "dtype": "float32", **settings})


def ask(handler, asked, **parameters):
    """Each pair of an adapter and a chat, all at once."""
    rows = []
    for adapter, chat in asked:
        options = {"adapter_id": adapter, "max_new_tokens": 6, "details": True, **parameters}
        rows += NativeExchange({"inputs": chat, "parameters": options}, handler.settings).requests
    tokens = [[update.token for update in each.updates] for each in handler.host.complete(rows)]
    return [([each.id for each in row], [each.logprob for each in row]) for row in tokens]


def assert_answers(handler, models, processor, chats=CHATS):
    asked = [(name, chat) for name in models for chat in chats]
    for (name, chat), (tokens, logprobs) in zip(asked, ask(handler, asked), strict=True):
        expected = sight.answer(models[name], processor, chat)
        assert tokens == expected[0], name
        assert logprobs == pytest.approx(expected[1], abs=2e-3), name


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sight") / "gemma"
    return folder, sight.save_sighted(folder, "gemma3")


@pytest.mark.parametrize("kind", sight.SIGHTED)
def test_families_with_an_adapter_on_their_towers(tmp_path, kind):
    processor = sight.save_sighted(tmp_path / "base", kind)
    mine = tiny.trained(sight.load(tmp_path / "base"), tiny.lora())
    mine.save_pretrained(tmp_path / "mine")
    models = {"base": sight.load(tmp_path / "base"), "mine": mine}
    # Chunks this short end inside images, wherever they may.
    with serving(tmp_path / "mine", batching={"max_step_tokens": 13}) as handler:
        assert_answers(handler, models, processor)
        assert_answers(handler, {"mine": mine}, processor, CHATS[1:2])
        info = handler.host.info()
    assert info.adapters[0].engine == "continuous"
    assert info.adapters[0].tensors_applied == info.adapters[0].tensors_saved
    assert info.load["prefix_tokens_reused"]


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_the_padded_engine(tmp_path, kind):
    processor = sight.save_sighted(tmp_path / "base", kind)
    mine = tiny.trained(sight.load(tmp_path / "base"), tiny.lora())
    mine.save_pretrained(tmp_path / "mine")
    with serving(tmp_path / "mine", engine="padded") as handler:
        assert_answers(handler, {"base": sight.load(tmp_path / "base"), "mine": mine}, processor)


def test_cached_blocks_depend_on_the_image_and_on_the_towers(tmp_path, gemma, monkeypatch):
    base, processor = gemma
    on_the_tower = r".*vision_tower.*\.(q|v)_proj"
    configs = {
        "tower": tiny.lora(target_modules=on_the_tower, use_dora=True),
        "projector": tiny.lora(
            target_modules=on_the_tower, modules_to_save=["multi_modal_projector"]
        ),
    }
    models = {name: tiny.trained(sight.load(base), config) for name, config in configs.items()}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    models["base"] = sight.load(base)
    reads, spans = [], ImageReader.spans
    monkeypatch.setattr(ImageReader, "spans", lambda *given: reads.append(1) or spans(*given))
    with serving(base, adapters={name: tmp_path / name for name in configs}) as handler:
        for seed in (0, 1, 0):
            for name, model in models.items():
                chats = [question(picture(seed), tiny.PROMPTS[1])]
                assert_answers(handler, {name: model}, processor, chats)
    assert len(reads) == 6


def test_a_caller_cannot_tell_that_another_sent_an_image(gemma, monkeypatch):
    reads, spans = [], ImageReader.spans
    monkeypatch.setattr(ImageReader, "spans", lambda *given: reads.append(1) or spans(*given))
    with serving(gemma[0], prefix_cache="scoped") as handler:
        for user in ("a", "b", "a"):
            ask(handler, [("base", CHATS[0])], user=user)
        assert len(reads) == 2


def test_a_text_that_spells_an_images_token_stays_text(gemma):
    with serving(gemma[0]) as handler:
        lengths = [
            handler({"inputs": question(picture(0), text), "details": True})[0]["details"]
            for text in ("", "<boi><soft>")
        ]
    assert lengths[1]["prompt_tokens"] - lengths[0]["prompt_tokens"] > 2


def test_a_tower_lies_in_a_file_until_it_is_used(gemma):
    with serving(gemma[0]) as handler:
        base = handler.host.model.base
        assert not any("vision" in name for name, _ in base.model.named_parameters())
        weights = [each for tower in base.towers.load().values() for each in tower.parameters()]
        assert not any(weight.untyped_storage().resizable() for weight in weights)


def test_what_cannot_take_an_image_says_so(base, gemma):
    with serving(base) as handler, pytest.raises(RequestError, match="does not read images"):
        handler({"inputs": CHATS[0]})
    with serving(gemma[0]) as handler, pytest.raises(RequestError, match="never cut"):
        handler({"inputs": CHATS[0], "truncate": 20})
    with serving(gemma[0], max_total_tokens=20) as handler:
        with pytest.raises(RequestError, match="never cut"):
            handler({"inputs": CHATS[0]})
        assert not handler.host.factory.prompts._with_images.cache


def test_eval_and_batch(tmp_path, gemma):
    base, processor = gemma
    mine = tiny.trained(sight.load(base), tiny.lora())
    mine.save_pretrained(tmp_path / "mine")
    whole = [*CHATS[0], {"role": "assistant", "content": [{"type": "text", "text": "a stone"}]}]
    (tmp_path / "held-out.jsonl").write_text(json.dumps({"messages": whole}))
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": CHATS[0], "max_new_tokens": 6}))

    def run(command, data, *more):
        arguments = [command, tmp_path / "mine", "--data", tmp_path / data, *more]
        arguments += ["--dtype", "float32"]
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    _, score = json.loads(run("eval", "held-out.jsonl", "--json"))["results"]
    inputs = processor.apply_chat_template(
        whole, tokenize=True, return_dict=True, return_tensors="pt"
    )
    labels = inputs["input_ids"].clone()
    labels[0, : -score["tokens"]] = -100
    assert score["loss"] == pytest.approx(mine(**inputs, labels=labels).loss.item(), abs=1e-3)
    run("batch", "in.jsonl", "--output", tmp_path / "out.jsonl")
    tokens, _ = sight.answer(mine, processor, CHATS[0])
    answer = json.loads((tmp_path / "out.jsonl").read_text())["generated_text"]
    assert answer == processor.decode(tokens, skip_special_tokens=True)


@pytest.mark.hub
def test_smolvlm_from_the_hub(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    # Trainers lower this size, and save their processor with the adapter.
    processor = hf.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    config = tiny.lora(target_modules=["q_proj", "v_proj", "proj"])
    mine = tiny.trained(sight.load(name, dtype=torch.float32), config, strength=0.02)
    mine.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with serving(tmp_path) as handler:
        chats = [question(picture(0, (300, 200)), "What is this?")]
        assert_answers(handler, {"default": mine}, processor, chats)
        assert handler.host.info().adapters[0].engine == "continuous"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sight") / "qwen"
    return folder, sight.save_sighted(folder, "qwen3_vl")


def test_photos_that_cannot_fit_are_refused_before_any_is_decoded(qwen, monkeypatch):
    monkeypatch.setattr(Picture, "decode", lambda _: pytest.fail("a photo was decoded"))
    url = sight.data_url(PIL.Image.new("RGB", (4000, 3000)), "JPEG")
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": url}] * 3}]
    with serving(qwen[0]) as handler, pytest.raises(RequestError, match="too long.*never cut"):
        ask(handler, [("base", chat)], mm_processor_kwargs={"max_pixels": 16_000_000})


@pytest.mark.parametrize("kind", sight.SIGHTED)
def test_an_images_size_tells_nearly_all_of_its_tokens_and_never_more(tmp_path, kind):
    sight.save_sighted(tmp_path, kind)
    config = hf.AutoConfig.from_pretrained(tmp_path)
    processor = ImageProcessor(tmp_path, config, hf.AutoTokenizer.from_pretrained(tmp_path))
    for size in ((40, 32), (24, 56), (200, 30)):
        picture(0, size).save(file := io.BytesIO(), "PNG")
        photos = [Picture(file.getvalue(), size)]
        tokens = len(processor.inputs(photos, {}).ids)
        assert 0 < processor.least_tokens(photos, {}) <= tokens


def test_a_requests_pixel_limit(qwen, gemma):
    folder, processor = qwen
    chat = question(picture(0, (64, 64)), "what?")
    small = copy.deepcopy(processor)
    small.image_processor.size = type(small.image_processor.size)(
        shortest_edge=256, longest_edge=1024
    )
    expected = sight.answer(sight.load(folder), small, chat)
    assert expected != sight.answer(sight.load(folder), processor, chat)
    with serving(folder) as handler:
        for limits in ({"max_pixels": 1024}, {"size": {"longest_edge": 1024}}):
            [(_, logprobs)] = ask(handler, [("base", chat)], mm_processor_kwargs=limits)
            assert logprobs == pytest.approx(expected[1], abs=2e-3)
    with serving(gemma[0]) as handler, pytest.raises(RequestError, match="has no max_pixels"):
        ask(handler, [("base", chat)], mm_processor_kwargs={"max_pixels": 1024})


def test_the_tower_reads_one_image_at_a_time(gemma, monkeypatch):
    read = []
    spans = ImageReader.spans

    def counting(self, ids, inputs, towers):
        read.append(len(inputs["pixel_values"]))
        return spans(self, ids, inputs, towers)

    monkeypatch.setattr(ImageReader, "spans", counting)
    with serving(gemma[0]) as handler:
        ask(handler, [("base", CHATS[1])])
    assert read == [1, 1, 1]


@pytest.mark.parametrize("most_images", [16, 0])
def test_a_card_keeps_room_for_images_unless_they_are_off(qwen, monkeypatch, most_images):
    """The CPU stands in for a card, on which reading an image peaks at 123 MB."""

    def peak_bytes(device, read):
        assert read()
        return 123_000_000

    def planned(gpus):
        settings = parse_settings({"model": qwen[0], "limits": {"max_images": most_images}})
        resolved = resolve(settings)
        model = served_model.ServedModel(
            settings, resolved, fetch(resolved.model), gpus, Leader(10)
        )
        model.start([])
        return model.engines.default.limits.memory_plan.activation_bytes

    load_base = served_model.load_base
    monkeypatch.setattr(served_model, "load_base", lambda files, _, *how: load_base(files, 0, *how))
    monkeypatch.setattr(image_memory, "peak_bytes", peak_bytes)
    assert planned(gpus=1) - planned(gpus=0) == (323_000_000 if most_images else 0)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_images_on_two_ranks(tmp_path, kind):
    processor = sight.save_sighted(tmp_path / "base", kind)
    mine = tiny.trained(sight.load(tmp_path / "base"), tiny.lora())
    mine.save_pretrained(tmp_path / "mine")
    with serving(tmp_path / "mine", num_gpus=0, tensor_parallel_size=2) as handler:
        assert_answers(handler, {"mine": mine}, processor)
        assert handler.host.info().adapters[0].engine == "continuous"
