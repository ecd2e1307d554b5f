"""The performance page, written from the stored results."""

import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from truewarp.bench import chart, results, tables
from truewarp.errors import InputError

_MOST_ROWS_UNFOLDED = 12


def read_all(folder: Path) -> list[results.Results]:
    """Return every device's results, GPUs first."""
    found = [results.read(path) for path in sorted(folder.glob("*.json"))]
    return sorted(found, key=lambda each: not each.on_gpu)


def _text(value: str) -> str:
    """Keep a model's name or a peer's error from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_", r"\\\g<0>", " ".join(value.split()))


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _markdown(table: tables.Table) -> str:
    numeric = [
        all(re.fullmatch(r"([\d,.]+(%| .?s| GiB| of \d+)?)?", cell) for cell in column) and any(column)
        for column in zip(*table.cells, strict=True)
    ]
    rule = f"|{'|'.join('--:' if right else '---' for right in numeric)}|"
    return "\n".join([_line(table.headings), rule, *map(_line, table.cells)])


def _bars(device: results.Results) -> Iterator[str]:
    yield f"## Bars on {_text(device.device)}"
    yield _markdown(tables.bar_table(device.rows))


def _section(device: results.Results) -> Iterator[str]:
    yield f"## {_text(device.device)}"
    for run in device.runs:
        groups = ", ".join(dict.fromkeys(row.group for row in run.rows))
        which = f" ({len(run.rows)} of the rows: {groups})" if len(device.runs) > 1 else ""
        yield _text(f"Measured{which} on {tables.describe(run)}")
    for table in tables.tables(device.rows):
        yield f"### {_text(table.title)}"
        if table.is_detail and len(table.cells) > _MOST_ROWS_UNFOLDED:
            yield from (
                f"<details><summary>All {len(table.cells)} rows</summary>",
                _markdown(table),
                "</details>",
            )
        else:
            yield _markdown(table)


def render(devices: Sequence[results.Results], chart_name: str) -> str:
    parts = [part for device in devices if device.on_gpu for part in _bars(device)]
    if chart.has_rows(devices):
        parts.append(f"![Each row's speed relative to its fastest peer]({chart_name})")
    parts += [part for device in devices for part in _section(device)] or ["No results are stored."]
    template = resources.files("truewarp.bench").joinpath("page.md").read_text(encoding="utf-8")
    return template.replace("{results}", "\n\n".join(parts))


def write(folder: Path, page: Path) -> None:
    """Write `page` from the results in `folder`, and its chart beside it."""
    if page.suffix != ".md":
        raise InputError(f"the page must be a .md file, not {page}")
    if not folder.is_dir():
        raise InputError(f"there is no folder of results at {folder}; run `truewarp bench` first")
    devices, image = read_all(folder), page.with_suffix(".png")
    if chart.has_rows(devices):
        chart.draw(devices, image)
    page.write_text(render(devices, image.name), encoding="utf-8")
