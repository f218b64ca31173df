"""Name an adapter or a model by its content, wherever it lies and whatever it is called."""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from serve_app.errors import PassingError
from serve_app.files.locate import NAMED_TEMPLATES, SIDE_FILES, STAGE_FILE, Artifact
from serve_app.files.sources import optional_json
from serve_app.files.weight_files import CONFIG_FILE, WEIGHT_SUFFIXES

TOKENIZER_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "chat_template*")
_SIDE_PATTERNS = (*CONFIG_FILE.values(), "generation_config.json", *TOKENIZER_FILES)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# These enter a version's second part, so that its first stays what `batch` has stored.
_INPUT_PATTERNS = (*PROCESSOR_FILES, "modules.json", "*sentence_*.json")
_DIGITS = 16
_HASHING_THREADS = 8  # a large model has many shards


class FilesChangedError(PassingError):
    """Something wrote to the files while they were read."""

    def __str__(self) -> str:
        return f"The files of {self.args[0]} changed while they were read. Try again."


def content_version(artifact: Artifact) -> str:
    return version_of(digests_of(deciding_files(artifact)))


def deciding_files(artifact: Artifact) -> dict[str, Path]:
    """The files that decide its answers, by name. A model card or a trainer's state does not."""
    files = {}
    for folder in reversed(artifact.config_folders):
        for file in folder.iterdir():
            if _is_a_side_file(file) and file.is_file():
                files[file.name] = file
            elif _describes_inputs(file):
                files[f"./{file.name}"] = file
    files |= {file.name: file for file in artifact.weight_files}
    return files | {f"{file.parent.name}/{file.name}": file for file in _inner_files(artifact)}


def stage_files(folder: Path) -> list[Path]:
    """The configs and weights of sentence-transformers' stages, such as `2_Dense`."""
    files = folder.glob("[0-9]*_*/*")
    return [file for file in files if STAGE_FILE.fullmatch(f"{file.parent.name}/{file.name}")]


def may_decide_answers(file: Path) -> bool:
    """By its name alone. A log that a trainer still appends to does not."""
    has_suffix = file.name.endswith((*WEIGHT_SUFFIXES, ".index.json", ".jinja"))
    return has_suffix or _is_a_side_file(file) or _describes_inputs(file)


def side_digests_of(adapter: Artifact, files: Mapping[str, Path]) -> dict[str, str]:
    """Those of an adapter's deciding files, other than its weights and its config."""
    main_files = (adapter.folder / CONFIG_FILE["adapter"], *adapter.weight_files)
    return digests_of({name: file for name, file in files.items() if file not in main_files})


def digests_of(files: Mapping[str, Path]) -> dict[str, str]:
    with ThreadPoolExecutor(_HASHING_THREADS, "hash") as threads:
        return dict(zip(files, threads.map(_file_digest, files.values()), strict=True))


def version_of(digests: Mapping[str, str]) -> str:
    """The folder's own files give the version. Those in subfolders add a second part to it."""
    top_level = {name: digest for name, digest in digests.items() if "/" not in name}
    version = combined_digest(top_level)[:_DIGITS]
    if len(top_level) == len(digests):
        return version
    return f"{version}-{combined_digest(digests)[:_DIGITS]}"


def combined_digest(digests: Mapping[str, str]) -> str:
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    return hashlib.sha256(listing.encode(errors="replace")).hexdigest()


@contextmanager
def unchanged(artifact: Artifact) -> Iterator[dict[str, Path]]:
    """Gives the deciding files, and raises if any is written to before the block ends."""
    files = deciding_files(artifact)
    before = [file_signature(file) for file in files.values()]
    yield files
    if before != [file_signature(file) for file in deciding_files(artifact).values()]:
        raise FilesChangedError(artifact.name)


def file_signature(file: Path) -> tuple[int, int, int]:
    """The change time catches copies that keep the old mtime."""
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _is_a_side_file(file: Path) -> bool:
    return file.suffix in SIDE_FILES and any(fnmatchcase(file.name, p) for p in _SIDE_PATTERNS)


def _describes_inputs(file: Path) -> bool:
    return any(fnmatchcase(file.name, pattern) for pattern in _INPUT_PATTERNS)


def _inner_files(artifact: Artifact) -> list[Path]:
    """A tokenizer's named templates, sentence-transformers' stages, and an X-LoRA's experts."""
    files = list((artifact.tokenizer_folder or artifact.folder).glob(f"{NAMED_TEMPLATES}/*.jinja"))
    files += stage_files(artifact.folder)
    if artifact.kind == "adapter":
        config = optional_json(artifact.folder / CONFIG_FILE["adapter"])
        if str(config.get("peft_type")).upper() == "XLORA":
            for expert in config.get("adapters") or ():
                files += (artifact.folder / expert).glob("adapter_*")
    return files


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
