"""Whisper's adapters give the words of transformers + PEFT, in both engines."""

import base64
import io
import json
import re
import sys
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter
from typer.testing import CliRunner

from serve_app import EndpointHandler
from serve_app.cli import app
from serve_app.errors import LoadError, RequestError
from serve_app.files import audio
from serve_app.settings.server import Limits
from serve_app.text.speech import token_times
from tests.support import speech
from tests.support.hosting import GPUS
from tests.support.speech import RATE, encoded, heard, sound

ROUTE = "/v1/audio/transcriptions"
SHORT = {"max_new_tokens": 12}
SAMPLES = sound(1.5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    base = speech.save_whisper(folder / "base")
    models = {
        "base": speech.load(base),
        "one": speech.save_adapter(folder / "one", base, 5),
        "two": speech.save_adapter(folder / "two", base, 2, "SEQ_2_SEQ_LM", use_dora=True),
        "german": speech.save_adapter(folder / "german", base, 3),
    }
    (folder / "german/generation_config.json").write_text('{"language": "german"}')
    return base, models


@pytest.fixture(scope="module", params=["continuous", "padded"])
def handler(request, trained):
    base, models = trained
    adapters = {name: base.parent / name for name in models if name != "base"}
    settings = {"dtype": "float32", "num_gpus": GPUS, "generation": SHORT}
    with EndpointHandler(base, adapters=adapters, engine=request.param, **settings) as handler:
        assert {each.engine for each in handler.host.info().adapters} == {request.param}
        yield handler


def recognize(handler, samples, **parameters):
    return handler({"inputs": encoded(samples), "parameters": parameters})


@pytest.mark.parametrize(
    "options",
    [{}, {"language": "es"}, {"num_beams": 3}, {"task": "translate"}, {"return_timestamps": True}],
    ids=str,
)
def test_each_adapter_gives_pefts_words_beside_the_others(handler, trained, options):
    base, models = trained
    jobs = [(name, sound(1.9, seed)) for name in ("base", "one", "two") for seed in range(3)]
    expected = [heard(models[name], base, samples, **options) for name, samples in jobs]
    assert len(set(expected)) > 4
    with ThreadPoolExecutor(9) as pool:
        replies = pool.map(
            lambda job: recognize(handler, job[1], adapter_id=job[0], **options), jobs
        )
    assert [reply["text"] for reply in replies] == expected


def test_the_language_is_detected_with_the_adapter_unless_that_names_one(handler, trained):
    base, models = trained
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    found = set()
    for name in ("base", "one", "two"):
        for seed in range(4):
            samples = sound(1, seed)
            [token] = models[name].detect_language(speech.features(base, samples))
            body = {"file": encoded(samples), "model": name, "response_format": "verbose_json"}
            language = handler(body, ROUTE)["language"]
            code = {"english": "en", "chinese": "zh", "german": "de", "spanish": "es"}[language]
            assert tokenizer.convert_ids_to_tokens(int(token)) == f"<|{code}|>"
            found.add(code)
    assert len(found) > 1
    expected = heard(models["german"], base, SAMPLES, language="de")
    assert recognize(handler, SAMPLES, adapter_id="german")["text"] == expected


@pytest.mark.parametrize(
    ("saved", "asked"),
    [
        ({"return_timestamps": True}, {}),
        ({"return_timestamps": True}, {"return_timestamps": False}),
        ({"max_length": 10}, {"max_new_tokens": None}),
        ({"forced_decoder_ids": [[1, 259], [2, 262]]}, {}),
        ({"forced_decoder_ids": [[1, 259], [2, 262]]}, {"language": "es"}),
        ({"forced_decoder_ids": None}, {}),
    ],
    ids=str,
)
def test_a_generation_config_acts_as_in_transformers(tmp_path, saved, asked):
    base = speech.save_whisper(tmp_path, **saved)
    short = sound(0.5, 1)  # so that no window follows
    expected = heard(speech.load(base), base, short, **asked)
    with EndpointHandler(base, dtype="float32", num_gpus=GPUS) as handler:
        assert recognize(handler, short, **SHORT | asked)["text"] == expected


def test_files_that_were_joined_are_read_whole():
    one = encoded(sound(1), "mp3")
    assert len(audio.decode(one + one + bytes(range(256)) * 4, Limits())) >= 2 * RATE


def test_a_prompt_goes_before_the_transcript(handler, trained):
    base, models = trained
    ids = hf.AutoTokenizer.from_pretrained(base).get_prompt_ids("Turin", return_tensors="pt")
    expected = heard(models["one"], base, SAMPLES, prompt_ids=ids, language="en")
    assert expected != heard(models["one"], base, SAMPLES, language="en")
    reply = recognize(handler, SAMPLES, adapter_id="one", prompt="Turin", language="en")
    assert reply["text"] == expected


def long_recording():
    pause = np.zeros(RATE // 5, np.int16)
    return np.concatenate([sound(1.7, 1), pause, sound(1.6, 2), pause, sound(0.9, 3)])


def test_long_audio_is_cut_where_it_is_quiet(handler, trained):
    base, models = trained
    samples = long_recording()
    cuts = list(audio.windows(samples, 2 * RATE))
    assert len(cuts) == 3
    assert not any(samples[cut.stop - 400 : cut.stop + 400].any() for cut in cuts[:2])
    expected = "".join(heard(models["one"], base, samples[cut], language="de") for cut in cuts)
    assert recognize(handler, samples, adapter_id="one", language="de")["text"] == expected


def test_the_five_formats_and_the_times_of_words(handler):
    def ask(form, **more):
        body = {"file": encoded(long_recording()), "model": "one", "response_format": form}
        return handler(body | more, ROUTE)

    assert ask("json")["usage"] == {"type": "duration", "seconds": 5}
    assert ask("text") == ask("json")["text"] + "\n"
    verbose = ask("verbose_json", timestamp_granularities=["word", "segment"])
    assert verbose["duration"] == pytest.approx(4.6)
    assert "".join(each["text"] for each in verbose["segments"]).strip() == verbose["text"]
    assert "".join(each["word"] for each in verbose["words"]) == verbose["text"].replace(" ", "")
    for kind in ("segments", "words"):
        times = [each[edge] for each in verbose[kind] for edge in ("start", "end")]
        assert times == sorted(times)
        assert 3.6 < times[-1] <= 4.6
    count = len(verbose["segments"])
    assert len(re.findall(r"^\d+\n00:00:0\d,\d{3} --> ", ask("srt"), re.MULTILINE)) == count
    assert ask("vtt").startswith("WEBVTT\n\n00:00:00.")


def test_words_are_timed_by_the_adapters_own_attention(handler, trained):
    base, models = trained
    reply = recognize(
        handler,
        SAMPLES,
        adapter_id="two",
        language="en",
        return_timestamps="word",
        max_new_tokens=6,
    )
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    opening = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    ids = torch.tensor([tokenizer.encode(opening + reply["text"], add_special_tokens=False)])
    layers = models["two"](
        input_features=speech.features(base, SAMPLES), decoder_input_ids=ids, output_attentions=True
    ).cross_attentions
    weights = torch.stack([layers[0][0, 1], layers[1][0, 0], layers[1][0, 3]], dim=1)
    assert reply["chunks"][-1]["timestamp"][1] == pytest.approx(
        token_times(weights[3:, :, :75].detach())[-1]
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_warping_is_transformers(seed):
    weights = torch.rand(9, 3, 40, generator=torch.Generator().manual_seed(seed)).double()
    standard = (weights - weights.mean(0)) / weights.std(0, correction=0)
    costs = -_median_filter(standard.transpose(0, 1), 7).mean(0)
    tokens, frames = _dynamic_time_warping(costs.numpy())
    is_jump = np.pad(np.diff(tokens), (1, 0), constant_values=1).astype(bool)
    assert token_times(weights) == pytest.approx((frames[is_jump] * 0.02).tolist())


@pytest.mark.parametrize("container", speech.CODECS)
def test_every_container_in_stereo_at_another_rate(container):
    content = encoded(sound(1, rate=48_000), container, 48_000, "stereo")
    assert audio.is_audio(content)
    samples = audio.decode(content, Limits())
    assert len(samples) == pytest.approx(RATE, rel=0.1)
    assert np.sqrt(np.square(samples.astype(float)).mean()) == pytest.approx(
        8000 / 2**0.5, rel=0.15
    )


def forged_rate(rate):
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(40_000))
    return content.getvalue()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"file": b"no sound"}, "damaged, or is not flac"),
        ({"file": b""}, "empty"),
        ({"file": encoded(SAMPLES)[:44]}, "no sound|damaged"),
        ({"file": b"ffconcat version 1.0\nfile other.wav\n"}, "damaged, or is not flac"),
        ({"file": forged_rate(1)}, "lasts over 1800 s"),
        ({"file": forged_rate(100_000_007)}, "sample rate is over"),
        ({"file": bytes(26_214_401)}, "over 26214400 bytes"),
        ({"language": "klingon"}, "no 'klingon'"),
        ({"timestamp_granularities": ["word"]}, "needs the response_format verbose_json"),
        ({"keywords": ["Turin"]}, "keywords is not supported"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_requests_name_their_cause(handler, changes, cause):
    with pytest.raises(RequestError, match=cause):
        handler({"file": encoded(SAMPLES)} | changes, ROUTE)


def test_text_and_audio_go_only_to_their_own_models(handler, base):
    with pytest.raises(RequestError, match="takes flac"):
        handler({"inputs": "hello"})
    with pytest.raises(RequestError, match="model of speech, and cannot generate"):
        handler({"inputs": "hello"}, "/generate")
    with EndpointHandler(base) as text_model:
        with pytest.raises(RequestError, match="is not a model of speech"):
            text_model({"inputs": base64.b64encode(encoded(SAMPLES)).decode()})
        part = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
        with pytest.raises(RequestError, match="input_audio"):
            text_model({"messages": [{"role": "user", "content": [part]}]}, "/v1/chat/completions")


def test_check_eval_and_batch_take_files(trained, tmp_path):
    base, models = trained
    said = [heard(models["one"], base, sound(1, n), language="de") for n in range(3)]
    for number in range(3):
        (tmp_path / f"{number}.wav").write_bytes(encoded(sound(1, number)))
    rows = [{"audio": f"{n}.wav", "text": text, "language": "de"} for n, text in enumerate(said)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(*arguments):
        flags = ["--dtype", "float32", "--set", "generation.max_new_tokens=12"]
        result = CliRunner().invoke(app, [*map(str, arguments), *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    one = base.parent / "one"
    scores = json.loads(run("eval", one, "--data", tmp_path / "rows.jsonl", "--json"))["results"]
    assert [each["word_error_rate"] > 0 for each in scores] == [True, False]
    run("batch", one, "--data", tmp_path / "rows.jsonl", "--output", tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"] for line in lines] == said
    again = ["batch", one, "--data", tmp_path / "rows.jsonl", "--output", tmp_path / "out.jsonl"]
    (tmp_path / "1.wav").unlink()
    run(*again)
    (tmp_path / "2.wav").write_bytes(encoded(sound(1, 9)))
    refused = CliRunner().invoke(app, list(map(str, again)))
    assert refused.exit_code == 1
    assert "recording of line 3 has changed" in " ".join(refused.output.split())
    assert (tmp_path / "out.jsonl").read_text().splitlines() == lines
    checked = json.loads(run("check", one, "--audio", tmp_path / "0.wav", "--json"))
    assert checked["adapters"][0]["answer"] == heard(
        models["one"], base, sound(1, 0), max_new_tokens=40
    )


def test_without_pyav_it_does_not_start(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(LoadError, match=r"pip install 'peft-serve\[audio\]'"):
        EndpointHandler(trained[0])
