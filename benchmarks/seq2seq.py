"""Time summaries with beams, and speech, beside CTranslate2 and PEFT's `generate`, in float32.

None of the three is behind HTTP. We and PEFT serve eight adapters. The peer has one merged model.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import faster_whisper
import numpy as np
import peft
import torch
import transformers as hf

from benchmarks.fixtures import OUTPUT, apart
from benchmarks.record import Figures
from benchmarks.workloads import WORDS, loras
from serve_app import EndpointHandler

_CLIENTS = 16
_ADAPTERS = loras(8)
_BEAMS = 4
_SUMMARY_TOKENS = 48
_SEARCH = {
    "num_beams": _BEAMS,
    "min_new_tokens": _SUMMARY_TOKENS,
    "max_new_tokens": _SUMMARY_TOKENS,
}

Request = tuple[str, Any]
"""An adapter, and a text or a file's path."""
Answer = Callable[[Sequence[Request]], list[str]]
Timing = tuple[float, list[str]]
"""Requests per second, and their answers."""


def _adapters(model: str, auto: Any, targets: list[str]) -> dict[str, Path]:
    """They are weak, so that Whisper still hears the words."""
    folders = {name: OUTPUT / model.split("/")[-1] / name for name in _ADAPTERS}
    for seed, folder in enumerate(folders.values()):
        if not folder.exists():
            torch.manual_seed(seed)
            config = peft.LoraConfig(r=16, lora_alpha=16, target_modules=targets)
            adapted = peft.get_peft_model(auto.from_pretrained(model), config)
            for name, weight in adapted.named_parameters():
                if "lora_B" in name:
                    weight.data.normal_(std=0.002)
            adapted.save_pretrained(folder)
    return folders


def _with_all(base: Any, folders: dict[str, Path]) -> Any:
    model = peft.PeftModel.from_pretrained(base, folders[_ADAPTERS[0]], _ADAPTERS[0])
    for name in _ADAPTERS[1:]:
        model.load_adapter(folders[name], name)
    return model


def _converted(model: str, *files: str) -> str:
    """A merged adapter changes the weights' values, and not their cost."""
    folder = OUTPUT / model.split("/")[-1] / "ctranslate2"
    if not folder.exists():
        converter = ctranslate2.converters.TransformersConverter(model, copy_files=list(files))
        converter.convert(str(folder), quantization="float32")
    return str(folder)


def _by_clients(ask: Callable[[Request], str]) -> Answer:
    def answer(requests: Sequence[Request]) -> list[str]:
        with ThreadPoolExecutor(_CLIENTS) as clients:
            return list(clients.map(ask, requests))

    return answer


def _in_batches(answer: Answer) -> Answer:
    """Each batch holds what the clients are waiting for."""
    return lambda requests: [
        text
        for start in range(0, len(requests), _CLIENTS)
        for text in answer(requests[start : start + _CLIENTS])
    ]


def _by_adapter(model: Any, generate: Callable[[list[Any]], list[str]]) -> Answer:
    def answer(requests: Sequence[Request]) -> list[str]:
        groups = defaultdict(list)
        for adapter, given in requests:
            groups[adapter].append(given)
        texts = {}
        for adapter, inputs in groups.items():
            model.set_adapter(adapter)
            texts[adapter] = iter(generate(inputs))
        return [next(texts[adapter]) for adapter, _ in requests]

    return _in_batches(answer)


def _timed(answer: Answer, requests: list[Request]) -> Timing:
    answer(requests[:2])
    began = time.perf_counter()
    texts = answer(requests)
    return len(requests) / (time.perf_counter() - began), texts


def _ours(
    model: str, folders: dict[str, Path], requests: list[Request], ask: Callable[..., str]
) -> Timing:
    """It has a process of its own, as a replica does. The others' idle threads would slow it."""
    with EndpointHandler(model, adapters=folders, dtype="float32") as handler:
        return _timed(_by_clients(partial(ask, handler)), requests)


def _figures(model: str, ours: Timing, peer: Timing, plain: Timing) -> Figures:
    same = sum(a.strip() == b.strip() for a, b in zip(ours[1], plain[1], strict=True))
    rates = {"ours_per_s": ours[0], "peer_per_s": peer[0], "peft_per_s": plain[0]}
    return {"model": model, "requests": len(ours[1]), **rates, "same_as_peft": same}


def _summary(handler: EndpointHandler, request: Request) -> str:
    payload = {"model": request[0], "inputs": request[1], "parameters": _SEARCH}
    return str(handler(payload)[0]["generated_text"])


def _transcript(handler: EndpointHandler, request: Request) -> str:
    body = {"model": request[0], "file": request[1].read_bytes(), "language": "en"}
    return str(handler(body, "/v1/audio/transcriptions")["text"])


def summaries(model: str = "google/flan-t5-small", requests: int = 48) -> Iterator[Figures]:
    """Texts of 100 to 400 words. Every summary has 48 tokens, so that all do the same work."""
    draws = random.Random(0)
    texts = [" ".join(draws.choices(WORDS, k=draws.randint(100, 400))) for _ in range(requests)]
    asked = [(draws.choice(_ADAPTERS), f"summarize: {text}") for text in texts]
    folders = _adapters(model, hf.AutoModelForSeq2SeqLM, ["q", "v"])
    ours = apart(_ours, model, folders, asked, _summary)
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    adapted = _with_all(hf.AutoModelForSeq2SeqLM.from_pretrained(model), folders)
    translator = ctranslate2.Translator(_converted(model), intra_threads=torch.get_num_threads())

    def generate(inputs: list[str]) -> list[str]:
        ids = adapted.generate(**tokenizer(inputs, padding=True, return_tensors="pt"), **_SEARCH)
        return list(tokenizer.batch_decode(ids, skip_special_tokens=True))

    def translate(batch: Sequence[Request]) -> list[str]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) for _, text in batch],
            beam_size=_BEAMS,
            min_decoding_length=_SUMMARY_TOKENS,
            max_decoding_length=_SUMMARY_TOKENS,
        )
        return [tokenizer.convert_tokens_to_string(each.hypotheses[0]) for each in results]

    peer = _timed(_in_batches(translate), asked)
    yield _figures(model, ours, peer, _timed(_by_adapter(adapted, generate), asked))


def speech(
    recordings: Path, model: str = "openai/whisper-tiny", requests: int = 32
) -> Iterator[Figures]:
    """`recordings` is a folder of English FLAC files, each under 30 s. Decoding is greedy."""
    draws = random.Random(0)
    files = sorted(recordings.glob("*.flac"))
    asked = [(draws.choice(_ADAPTERS), files[n % len(files)]) for n in range(requests)]
    folders = _adapters(model, hf.WhisperForConditionalGeneration, ["q_proj", "v_proj"])
    ours = apart(_ours, model, folders, asked, _transcript)
    processor = hf.WhisperProcessor.from_pretrained(model)
    adapted = _with_all(hf.WhisperForConditionalGeneration.from_pretrained(model), folders)
    converted = _converted(model, "tokenizer.json", "preprocessor_config.json")
    whisper = faster_whisper.WhisperModel(converted, cpu_threads=torch.get_num_threads())
    pipeline = faster_whisper.BatchedInferencePipeline(whisper)

    def samples_of(paths: Sequence[Path]) -> list[Any]:
        return [faster_whisper.decode_audio(str(path)) for path in paths]

    def generate(paths: list[Path]) -> list[str]:
        features = processor(samples_of(paths), sampling_rate=16_000, return_tensors="pt")
        ids = adapted.generate(**features, language="en", task="transcribe")
        return list(processor.batch_decode(ids, skip_special_tokens=True))

    def transcribe(batch: Sequence[Request]) -> list[str]:
        """It batches the clips of one recording, so the files are joined, 30 s apart."""
        clips = samples_of([path for _, path in batch])
        joined = np.concatenate([np.pad(clip, (0, 480_000 - len(clip))) for clip in clips])
        times = [{"start": 30 * n, "end": 30 * n + 30} for n in range(len(clips))]
        segments, _ = pipeline.transcribe(
            joined, language="en", beam_size=1, clip_timestamps=times, batch_size=_CLIENTS
        )
        return [segment.text for segment in segments]

    peer = _timed(_in_batches(transcribe), asked)
    yield _figures(model, ours, peer, _timed(_by_adapter(adapted, generate), asked))
