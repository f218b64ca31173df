"""Tiny random models that read images, and what transformers + PEFT answer with them."""

import base64
import importlib
import io

import numpy as np
import PIL.Image
import torch
import transformers as hf

from serve_app.engine.process import use_pixtral_without_torchvision
from tests.support import tiny
from tests.support.families import FAMILIES

_TEXT = {
    "vocab_size": 340,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2}
_VIT = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64}
_QWEN_TOWER |= {"num_position_embeddings": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_IMAGES = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
_QWEN = {
    "tokens": _QWEN_TOKENS,
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "images": ("Qwen2VLImageProcessor", _QWEN_IMAGES),
    "processor": ("qwen3_vl", "Qwen3VLProcessor", {"video_processor": None}),
}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_SOUND_TOKENS = {"audio_token": "<sound>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
SIGHTED = {
    "qwen3_vl": {
        **_QWEN,
        "text": {"rope_parameters": _MROPE},
        "vision": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5": {**_QWEN, "text": FAMILIES["qwen3_5"][1], "vision": _QWEN_TOWER},
    "gemma3": {
        "tokens": _GEMMA_TOKENS,
        "placeholder": "<boi>",
        "text": _WINDOWED,
        "vision": _VIT | {"image_size": 24},
        "config": {"mm_tokens_per_image": 36},
        "images": ("Gemma3ImageProcessor", {"size": {"height": 24, "width": 24}}),
        "processor": ("gemma3", "Gemma3Processor", {"image_seq_length": 36}),
    },
    "gemma4": {
        "tokens": _GEMMA_TOKENS | {"video_token": "<|video|>", **_SOUND_TOKENS},
        "placeholder": "<soft>",
        "text": FAMILIES["gemma4"][1]
        | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 340},
        "vision": _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64},
        "images": ("Gemma4ImageProcessor", {"patch_size": 4, "max_soft_tokens": 70}),
        "processor": (
            "gemma4",
            "Gemma4Processor",
            {"video_processor": None, "feature_extractor": None},
        ),
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "placeholder": "[IMG]",
        "text": {"model_type": "mistral"},
        "vision": _VIT | {"model_type": "pixtral", "image_size": 64},
        "images": (
            "PixtralImageProcessor",
            {"size": {"longest_edge": 48}, "patch_size": {"height": 4, "width": 4}},
        ),
        "processor": ("pixtral", "PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2}),
    },
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{% if part.type == 'image' %}IMAGE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def picture(seed, size=(40, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


def data_url(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def question(*parts):
    """A chat of one message, from texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def save_sighted(folder, kind):
    """Returns its processor."""
    spec = SIGHTED[kind]
    template = _TEMPLATE.replace("IMAGE", spec["placeholder"])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tiny.make_tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=template,
        extra_special_tokens=spec["tokens"],
    )
    ids = {f"{k}_id": tokenizer.convert_tokens_to_ids(v) for k, v in spec["tokens"].items()}
    config = hf.AutoConfig.for_model(
        kind,
        text_config=_TEXT | spec["text"],
        vision_config=dict(spec["vision"]),
        initializer_range=0.2,
        tie_word_embeddings=False,
        **spec.get("config", {}),
    )
    for name, token_id in ids.items():
        setattr(config, name, token_id)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # Gemma 3 begins it at zero
            parameter.data.normal_(std=0.5)
    model.save_pretrained(folder)
    processor = _processor(spec, tokenizer, template)
    processor.save_pretrained(folder)
    return processor


def _processor(spec, tokenizer, template):
    """transformers' own, whose parts for video need torchvision and are left out."""
    use_pixtral_without_torchvision()
    family, name, options = spec["processor"]
    kind = getattr(
        importlib.import_module(f"transformers.models.{family}.processing_{family}"), name
    )
    backend = "" if hf.utils.is_torchvision_available() else "Pil"  # as AutoImageProcessor chooses
    images = getattr(hf, spec["images"][0] + backend)(**spec["images"][1])
    lenient = type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    processor = lenient(
        image_processor=images, tokenizer=tokenizer, chat_template=template, **options
    )
    lenient.get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])
    return processor


def load(folder, **options):
    return hf.AutoModelForImageTextToText.from_pretrained(folder, **options)


def inputs_for(processor, messages):
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@torch.no_grad()
def answer(model, processor, messages, count=6):
    """Its tokens, and their log probabilities."""
    inputs = inputs_for(processor, messages)
    output = model.generate(
        **inputs,
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = [step[0].log_softmax(-1).max().item() for step in output.logits]
    return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), logprobs
