"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

import glob
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import tqdm

from truewarp.errors import InputError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_WEIGHTS, _WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    _WEIGHTS_INDEX,
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


class _NoProgress(tqdm):
    """The Hub's client would draw a bar for the small files on every load, cached or not."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


class Checkpoint:
    """A model's files. From the Hub, weights come last, so a refused config costs no large download."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        self._name, self._revision = os.fspath(name_or_folder), revision
        if not self._name:
            raise InputError("the model's name is empty")
        path = Path(self._name).expanduser()
        if path.is_file():
            raise InputError("this is a file; give the folder that holds config.json, or a .gguf file")
        self._on_hub = not path.is_dir()
        self.folder = self._download(_SMALL_FILES, _NoProgress) if self._on_hub else path

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            has_gguf = "gguf" in self._name.lower() if self._on_hub else any(self.folder.glob("*.gguf"))
            raise InputError(f"{name} is missing{'; name one of its .gguf files' * has_gguf}") from None
        except ValueError as error:
            raise InputError(f"{name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{name} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """Return the safetensors files, after fetching any that are still on the Hub."""
        names = [_WEIGHTS]
        # As in transformers, the single file wins over an index that an earlier save left behind.
        if (self.folder / _WEIGHTS_INDEX).is_file() and not (self.folder / _WEIGHTS).is_file():
            shards = self.read_json(_WEIGHTS_INDEX).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise InputError(f"{_WEIGHTS_INDEX} has no weight_map")
            names = sorted({str(shard) for shard in shards.values()})
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self._on_hub and self._download(missing, tqdm) != self.folder:
            raise InputError("the model changed on the Hub during the download; try again")
        for name in missing:
            if not (self.folder / name).is_file():
                raise InputError(f"{name} is missing (weights are read only from safetensors files)")
        return [self.folder / name for name in names]

    def _download(self, names: Sequence[str], progress: type[tqdm]) -> Path:
        return _download(self._name, self._revision, names, progress, "folder")


def find_gguf(name: str | os.PathLike[str], revision: str | None) -> Path | None:
    """Return the file that a name ending in .gguf means: on disk, or owner/repository/file on the Hub."""
    path = Path(name).expanduser()
    if path.suffix.lower() != ".gguf" or path.is_dir():
        return None
    if path.is_file():
        return path
    if path.is_absolute() or len(path.parts) < 3 or path.parent.is_dir():
        raise InputError("no such file")
    repository, inside = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    # The first file of a split model brings the others.
    pattern = re.sub(r"-00001(?=-of-\d{5}\.gguf$)", "-?????", glob.escape(inside))
    fetched = _download(repository, revision, [pattern], tqdm, "file") / inside
    if not fetched.is_file():
        raise InputError(f"{repository} has no file {inside}")
    return fetched


def _download(
    repository: str, revision: str | None, names: Sequence[str], progress: type[tqdm], sought: str
) -> Path:
    try:
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=list(names), tqdm_class=progress
        )
    except HFValidationError:
        raise InputError(f"no such {sought}") from None
    except Exception as error:  # The Hub's client also lets its HTTP library's own errors through.
        raise InputError(
            f"no such {sought}, and fetching it from the Hub failed: {summary(error)}"
        ) from error
    return Path(folder)


def summary(error: Exception) -> str:
    """Return another library's message on one line of bounded length."""
    return " ".join(str(error).split())[:400] or type(error).__name__
