"""The handler.py that people write: PEFT's `generate`, one request at a time."""

from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer


class EndpointHandler:
    def __init__(self, path: str) -> None:
        first, *others = sorted(Path(path).glob("a?"))
        self.model = AutoPeftModelForCausalLM.from_pretrained(
            first, adapter_name=first.name, dtype=torch.bfloat16
        )
        for folder in others:
            self.model.load_adapter(folder, folder.name)
        self.tokenizer = AutoTokenizer.from_pretrained(self.model.config.name_or_path)

    def __call__(self, data: dict[str, Any]) -> list[dict[str, str]]:
        count = data["parameters"]["max_new_tokens"]
        self.model.set_adapter(data["parameters"]["adapter_id"])
        inputs = self.tokenizer(data["inputs"], return_tensors="pt")
        ids = self.model.generate(**inputs, max_new_tokens=count, min_new_tokens=count)
        return [{"generated_text": self.tokenizer.decode(ids[0, -count:])}]
