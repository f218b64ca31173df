"""Name an adapter or a model by its content, wherever it lies and whatever it is called."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serve_app.files.locate import SIDE_FILES, Artifact
from serve_app.files.weight_files import CONFIG_FILE

TOKENIZER_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "chat_template*")
_CONFIG_FILES = (*CONFIG_FILE.values(), "generation_config.json")
_DIGITS = 16


def content_version(artifact: Artifact) -> str:
    """A hash of the files that decide its answers. A model card or a trainer's state does not."""
    patterns = (*_CONFIG_FILES, *TOKENIZER_FILES)
    files = {
        file.name: file
        for folder in reversed(artifact.config_folders)
        for pattern in patterns
        for file in folder.glob(pattern)
        if file.suffix in SIDE_FILES and file.is_file()
    }
    files |= {file.name: file for file in artifact.weight_files}
    names = sorted(files)
    with ThreadPoolExecutor(8, "hash") as threads:  # a large model has many shards
        digests = threads.map(_digest, [files[name] for name in names])
    listing = "".join(f"{digest}  {name}\n" for digest, name in zip(digests, names, strict=True))
    return hashlib.sha256(listing.encode(errors="replace")).hexdigest()[:_DIGITS]


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
