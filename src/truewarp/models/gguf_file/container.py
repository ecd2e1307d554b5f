"""The container: metadata, and tensors by their GGUF names.

The gguf package's own reader takes several seconds over a vocabulary, and does not say which tensor is wrong.
"""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truewarp.errors import InputError
from truewarp.ops.gguf_blocks.layouts import LAYOUTS

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class Entry(NamedTuple):
    """`data` is a view of the file: floats, or for a block format uint8 [..., bytes of a row]."""

    format: str
    shape: tuple[int, ...]
    data: Tensor


class _Header:
    """Reads a header's values in turn. Every count is checked against the file before it is believed."""

    def __init__(self, content: mmap.mmap) -> None:
        self._content, self.position = content, 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self._content):
            raise InputError("the file is truncated or damaged: it ends inside its header")
        return self._content[start : self.position]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        content = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", content)

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, key: str) -> Any:
        (kind,), count = self.numbers("I"), None
        if kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind == _STRING:
            return self.text() if count is None else [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise InputError(f"the metadata's {key} has values of an unknown type, {kind}")
        return self.numbers(_NUMBERS[kind])[0] if count is None else list(self.numbers(_NUMBERS[kind], count))

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Return a tensor's name, its shape in torch's order, its format's number and its offset."""
        name, (rank,) = self.text(), self.numbers("I")
        return name, self.numbers("Q", rank)[::-1], self.numbers("I")[0], self.numbers("Q")[0]


def read_container(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Return the metadata and the tensors of a file, and of its fellows if the model is split."""
    metadata, entries = _read_file(path)
    if metadata.get("split.count", 0) in (0, 1):
        return metadata, entries
    name = _SPLIT_NAME.fullmatch(path.name)
    if name is None or metadata.get("split.no") or int(name[2]) != metadata["split.count"]:
        raise InputError("this is a part of a split model; give the one that ends in -00001-of-NNNNN.gguf")
    for number in range(2, int(name[2]) + 1):
        part = path.with_name(f"{name[1]}-{number:05}-of-{name[2]}.gguf")
        try:
            more = _read_file(part)[1]
        except InputError as error:
            raise InputError(f"{part.name}: {error}") from None
        if repeated := entries.keys() & more.keys():
            raise InputError(f"{part.name} repeats {min(repeated)}")
        entries |= more
    return metadata, entries


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError("this is not a GGUF file: it does not start with those letters")
            # Mapped privately, because torch has no tensors that are read-only.
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise InputError(f"the file cannot be read: {error.strerror}") from None
    header = _Header(content)
    if (version := header.numbers("I", 2)[1]) not in (2, 3):
        raise InputError(f"GGUF version {version} is not supported (supported: 2 and 3, little-endian)")
    tensor_count, key_count = header.numbers("Q", 2)
    metadata = {}
    for _ in range(key_count):
        key = header.text()
        metadata[key] = header.value(key)
    table = [header.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 8 or alignment % 8:
        raise InputError(f"general.alignment must be a positive multiple of 8, not {alignment!r}")
    data = torch.frombuffer(content, dtype=torch.uint8)[-(-header.position // alignment) * alignment :]
    entries = {}
    for name, shape, kind, offset in table:
        if name in entries:
            raise InputError(f"the file has {name} twice")
        if offset % alignment:
            raise InputError(f"the file is damaged: {name} does not start at a multiple of {alignment} bytes")
        entries[name] = _entry(name, shape, _format(name, kind), data, offset)
    return metadata, entries


def _format(name: str, kind: int) -> str:
    try:
        from gguf import GGMLQuantizationType
    except ImportError:
        raise InputError("GGUF files need the gguf package: pip install gguf") from None
    try:
        format = GGMLQuantizationType(kind).name
    except ValueError:
        format = f"an unknown format, number {kind}"
    if format not in FLOAT_TYPES and format not in LAYOUTS:
        raise InputError(f"{name} is in {format} (supported: {', '.join([*FLOAT_TYPES, *LAYOUTS])})")
    return format


def _entry(name: str, shape: tuple[int, ...], format: str, data: Tensor, offset: int) -> Entry:
    if not shape or not all(shape):
        raise InputError(f"{name} is empty: its shape is {list(shape)}")
    if format in FLOAT_TYPES:
        dtype, columns = FLOAT_TYPES[format], shape[-1]
    else:
        layout = LAYOUTS[format]
        if shape[-1] % layout.elements:
            raise InputError(
                f"{name} has rows of {shape[-1]}, but {format} needs a multiple of {layout.elements}"
            )
        dtype, columns = torch.uint8, shape[-1] // layout.elements * layout.size
    end = offset + math.prod(shape[:-1]) * columns * dtype.itemsize
    if end > len(data):
        raise InputError(
            f"the file is truncated: {name} ends {end - len(data):,} bytes past it; fetch it again"
        )
    return Entry(format, shape, data[offset:end].view(dtype).view(*shape[:-1], columns))
