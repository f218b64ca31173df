"""Change a saved folder as other programs and people do."""

import json

from safetensors.torch import load_file, save_file

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def config(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def tensors(change, file=WEIGHTS):
    def edit(folder):
        saved = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
        save_file(change(saved), folder / file, {"format": "pt"})

    return edit


def renamed(change, file=WEIGHTS):
    return tensors(lambda saved: {change(name): value for name, value in saved.items()}, file)
