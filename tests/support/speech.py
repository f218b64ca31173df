"""A tiny random Whisper, recordings in each format, and what plain PEFT hears in them."""

import io

import av
import numpy as np
import peft
import torch
import transformers as hf
from tokenizers import AddedToken, pre_tokenizers

RATE = 16_000
WINDOW_S = 2
LANGUAGES = ["en", "zh", "de", "es"]
_MARKS = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm", "startofprev"]
ON_ATTENTION = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "k_proj", "fc1"]}
CODECS = {
    "wav": "pcm_s16le",
    "flac": "flac",
    "mp3": "libmp3lame",
    "ogg": "libopus",
    "webm": "libopus",
    "mp4": "aac",
}


def save_whisper(folder, **generation):
    """Its windows last two seconds."""
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = hf.WhisperTokenizer(vocab={each: n for n, each in enumerate(letters)}, merges=[])
    marks = [f"<|{each}|>" for each in (*_MARKS, "nospeech", "notimestamps")]
    tokenizer.add_tokens([AddedToken(each, special=True) for each in marks], special_tokens=True)
    tokenizer.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(50 * WINDOW_S + 1)])
    named = tokenizer.get_added_vocab()
    end = named["<|endoftext|>"]
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    ids["decoder_start_token_id"] = named["<|startoftranscript|>"]
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 96}
    config = hf.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=64,
        max_source_positions=50 * WINDOW_S,
        max_target_positions=64,
        tie_word_embeddings=False,
        init_std=0.2,
        begin_suppress_tokens=None,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **ids,
    )
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration(config)
    saved = {
        "is_multilingual": True,
        "lang_to_id": {f"<|{code}|>": named[f"<|{code}|>"] for code in LANGUAGES},
        "task_to_id": {task: named[f"<|{task}|>"] for task in ("transcribe", "translate")},
        "no_timestamps_token_id": named["<|notimestamps|>"],
        "prev_sot_token_id": named["<|startofprev|>"],
        "alignment_heads": [[0, 1], [1, 0], [1, 3]],
        "max_initial_timestamp_index": 10,
        "begin_suppress_tokens": [end],
        # Only printable letters are left, so that texts can be compared.
        "suppress_tokens": [*range(94, 220), *range(221, 256), *(named[m] for m in marks[:-1])],
        "forced_decoder_ids": [[1, None], [2, named["<|transcribe|>"]]],
        "max_length": 64,
    }
    model.generation_config = hf.GenerationConfig(**ids, **saved | generation)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    hf.WhisperFeatureExtractor(chunk_length=WINDOW_S).save_pretrained(folder)
    return folder


def load(base):
    return hf.WhisperForConditionalGeneration.from_pretrained(base, attn_implementation="eager")


def save_adapter(folder, base, seed=1, task_type=None, **options):
    """Returns PEFT's model. Recipes leave `task_type` empty, and some set it by mistake."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(load(base), peft.LoraConfig(**ON_ATTENTION | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.active_peft_config.task_type = task_type
    model.save_pretrained(folder)
    model.active_peft_config.task_type = None
    return model.eval()


def sound(seconds, seed=0, rate=RATE):
    """Tones that change ten times a second."""
    count = round(seconds * rate)
    pitches = np.random.default_rng(seed).uniform(150, 3000, count * 10 // rate + 1)
    phases = np.cumsum(pitches[np.arange(count) * 10 // rate]) * 2 * np.pi / rate
    return (8000 * np.sin(phases)).astype(np.int16)


def encoded(samples, container="wav", rate=RATE, layout="mono"):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(CODECS[container], rate=rate, layout=layout)
        channels = samples.repeat(2 if layout == "stereo" else 1)[None]
        frame = av.AudioFrame.from_ndarray(channels, format="s16", layout=layout)
        frame.sample_rate = rate
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def features(base, samples):
    extractor = hf.WhisperFeatureExtractor.from_pretrained(base)
    return extractor(samples / 2**15, sampling_rate=RATE, return_tensors="pt").input_features


def heard(model, base, samples, **options):
    """The text of Whisper's own `generate` for one window, and for what it leaves of that."""
    options = {"max_new_tokens": 12, "force_unique_generate_call": True} | options
    ids = model.generate(input_features=features(base, samples), **options)[0]
    config = model.generation_config
    first_time = config.no_timestamps_token_id + 1
    segments, frames = model._retrieve_segment(
        seek_sequence=ids[(ids < config.eos_token_id) | (ids >= first_time)],
        seek_outputs=[None],
        time_offset=torch.zeros(1),
        timestamp_begin=first_time,
        seek_num_frames=[0],
        time_precision=0.02,
        time_precision_features=0.01,
        input_stride=2,
        prev_idx=0,
        idx=0,
        return_token_timestamps=False,
        decoder_input_ids=ids[:0],
    )
    stopped = frames * RATE // 100
    rest = ""
    if 0 < stopped < len(samples) - RATE // 2:
        language = next(mark for mark, token in config.lang_to_id.items() if token in ids)
        rest = heard(model, base, samples[stopped:], **options | {"language": language})
        ids = torch.cat([each["tokens"] for each in segments])
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    return (
        tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False) + rest
    )
