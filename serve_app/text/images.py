"""Turn pictures into the model's inputs, and into the text that stands for them in a prompt."""

import copy
import hashlib
import importlib.util
import inspect
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoImageProcessor, BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from serve_app.engine.process import use_pixtral_without_torchvision
from serve_app.errors import RequestError, summary, without_paths
from serve_app.files.images import Picture
from serve_app.files.sources import optional_json
from serve_app.private.transformers import image_token_counts

_NOT_MARKED = "(?<!\U000f0000)"
_OF_THE_TOKENIZER = ("input_ids", "attention_mask", "text_replacement_offsets")


@dataclass(frozen=True)
class ImageInputs:
    """What the processor makes of one image, or of several together."""

    texts: list[str]
    """For each image, its placeholder spelled out as its tokens."""
    ids: list[int]
    """Those of the texts."""
    tensors: dict[str, Tensor]
    token_kinds: dict[str, dict[int, int]]
    """For each input that has a value for every token, that value by id. Text has 0."""

    @property
    def digest(self) -> bytes:
        found = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            found.update(f"{name} {tensor.shape}".encode())
            found.update(tensor.contiguous().numpy().data)
        return found.digest()

    def inputs(self, ids: Sequence[int]) -> dict[str, Tensor]:
        """What the model takes besides these ids."""
        per_token = {
            name: torch.tensor([[kinds.get(token, 0) for token in ids]])
            for name, kinds in self.token_kinds.items()
        }
        return self.tensors | per_token


@dataclass(frozen=True)
class ProcessedImages:
    text: str
    """The prompt, with each image's placeholder spelled out as its tokens."""
    each: Sequence[ImageInputs]
    """A tower reads them one by one, so that its memory does not grow with their number."""
    together: Callable[[], ImageInputs]
    """For `generate`, which takes them all at once."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for image in self.each for tensor in image.tensors.values())


class ImageProcessor:
    """transformers' own processor, without its parts for video and sound.

    Its files are read at once. A fault in them refuses images, and leaves text alone.
    """

    def __init__(
        self,
        folder: Path,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        of_base: "ImageProcessor | None" = None,
    ) -> None:
        self._model_type = config.model_type
        self._tokenizer = tokenizer
        inherited = of_base.saved if of_base else {}
        self.saved: dict[str, Any] = optional_json(folder / "processor_config.json") or inherited
        self._processor: Any = None
        self._lock = threading.Lock()
        self._damage = None
        try:
            self._of_images = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            self._damage = without_paths(summary(error, 200))

    def least_tokens(self, pictures: Sequence[Picture], arguments: Mapping[str, Any]) -> int:
        """How many they take at least, by their sizes alone. 0 if the processor cannot tell."""
        processor = self._built()
        options = self._options(arguments)
        sizes = [picture.size for picture in pictures]
        try:
            # Either side may be the height, once a photo is turned upright.
            upright = image_token_counts(processor, sizes, **options)
            turned = image_token_counts(processor, [size[::-1] for size in sizes], **options)
        except Exception:  # not every family has it, and processing will name any other cause
            return 0
        return int(sum(map(min, upright, turned)))

    def process(
        self, text: str, pictures: Sequence[Picture], arguments: Mapping[str, Any]
    ) -> ProcessedImages:
        """`text` may have marks around what a user spelled, which is then no placeholder."""
        processor = self._built()
        placeholder = processor.image_token
        pieces = re.split(_NOT_MARKED + re.escape(placeholder), text)
        if len(pieces) != len(pictures) + 1:
            raise RequestError(
                f"messages: the chat template shows {len(pieces) - 1} images, and the chat has "
                f"{len(pictures)}. Put images in a user's message.",
                field="messages",
            )
        options = self._options(arguments)
        each = [self.inputs([picture], options) for picture in pictures]
        for index, image in enumerate(each):
            pieces[index] += image.texts[0]
        together = partial(self.inputs, pictures, options)
        return ProcessedImages("".join(pieces), each, together)

    def _options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A request's `mm_processor_kwargs`, as this processor takes them."""
        for key in arguments:
            if key not in self._of_images.valid_kwargs.__annotations__:
                raise RequestError(
                    f"mm_processor_kwargs: this model's image processor has no {key}.",
                    field="mm_processor_kwargs",
                )
        options = dict(arguments)
        if options.keys() & {"min_pixels", "max_pixels"}:
            saved = self._of_images.size
            most = options.pop("max_pixels", saved["longest_edge"])
            least = options.pop("min_pixels", min(saved["shortest_edge"], most))
            options["size"] = {"shortest_edge": least, "longest_edge": most}
        return options

    def inputs(self, pictures: Sequence[Picture], options: Mapping[str, Any]) -> ImageInputs:
        processor = self._built()
        decoded = [picture.decode() for picture in pictures]
        try:
            made = processor(
                text=[" ".join([processor.image_token] * len(pictures))],
                images=[decoded],
                return_text_replacement_offsets=True,
                return_tensors=None,
                padding=False,
                **options,
            )
        except ValueError as error:  # as for a strip that is too narrow
            message = f"image_url: the model cannot take an image. {summary(error, 200)}"
            raise RequestError(message, field="messages") from None
        texts = [found["replacement"] for found in made["text_replacement_offsets"][0]]
        ids = made["input_ids"][0]
        tensors = {}
        token_kinds = {}
        for name in made.keys() - _OF_THE_TOKENIZER:
            if name.endswith("token_type_ids"):
                token_kinds[name] = dict(zip(ids, map(int, made[name][0]), strict=True))
            else:
                tensors[name] = BatchFeature({name: made[name]}, tensor_type="pt")[name]
        return ImageInputs(texts, list(ids), tensors, token_kinds)

    def _built(self) -> Any:
        with self._lock:
            if self._processor is None and self._damage is None:
                try:
                    self._processor = self._build()
                except Exception as error:
                    self._damage = without_paths(summary(error, 200))
        if self._damage:
            message = f"image_url: this model's image processor cannot be loaded. {self._damage}"
            raise RequestError(message, field="messages")
        return self._processor

    def _build(self) -> Any:
        kind = _processor_class(self.saved.get("processor_class"), self._model_type)
        lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        parameters = inspect.signature(kind.__init__).parameters
        arguments = {key: value for key, value in self.saved.items() if key in parameters}
        arguments |= dict.fromkeys(kind.get_attributes())
        arguments["image_processor"] = self._of_images
        arguments["tokenizer"] = copy.deepcopy(self._tokenizer)  # some processors add tokens
        return lenient(**arguments)


def _processor_class(saved_name: str | None, model_type: str) -> Any:
    """From its own module, since the package hides those that ask for torchvision."""
    name = saved_name or PROCESSOR_MAPPING_NAMES[model_type]
    if name == "PixtralProcessor":
        use_pixtral_without_torchvision()
    for each_type, each_name in PROCESSOR_MAPPING_NAMES.items():
        family = model_type_to_module_name(each_type)
        module = f"transformers.models.{family}.processing_{family}"
        if each_name == name and importlib.util.find_spec(module):
            return getattr(importlib.import_module(module), name)
    raise LookupError(f"transformers has no {name}")
