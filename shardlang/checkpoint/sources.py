"""Which checkpoint a path stands for. A folder can hold several, and an old one must not hide a new one."""

from __future__ import annotations

import contextlib
import re
import warnings
from pathlib import Path

from shardlang.checkpoint import pickled_files
from shardlang.checkpoint.dcp_folder import METADATA, FolderReader
from shardlang.checkpoint.safetensors_files import INDEX_SUFFIX, SafetensorsReader, read_index
from shardlang.checkpoint.storage import Reader, subfolders_with
from shardlang.core.errors import ShardingError

_PICKLED = (pickled_files.FILE, pickled_files.INDEX)


def open_checkpoint(path: Path, check_all: bool) -> Reader:
    """In a folder, `.metadata` comes first, then a file with the name of an index, an index, and any other file.
    Pickled weights count only if there is none of those.

    The first is refused if one that is as recent holds some of the same keys. `.metadata` only gets a warning,
    since exporting a checkpoint's weights into its own folder is usual.
    """

    def opened(source: Path) -> Reader:
        if source.name in _PICKLED:
            return pickled_files.open_pickled(source)
        return FolderReader(source.parent, check_all) if source.name == METADATA else SafetensorsReader(source)

    if not path.exists() and not _names_a_file(path):
        raise ShardingError(
            f"the folder {path} does not exist: name one that a save has written. "
            "For a model on the Hugging Face hub, call shardlang.hf.from_pretrained."
        )
    preferred, others = _sources(path)
    if path.is_dir() and not preferred[0].exists():
        raise ShardingError(
            f"{preferred[0]} is missing, and so is any file of weights: name a checkpoint that a save has finished"
            + subfolders_with(path, METADATA, "*.safetensors", *_PICKLED)
        )
    if _lacks_index(preferred):
        raise ShardingError(f"{path} lacks the index of its files, such as {preferred[0].name}: copy the whole folder")
    if len(preferred) > 1:
        raise ShardingError(f"{path} holds {', '.join(file.name for file in preferred[:4])}: name the one to load")
    source, reader = preferred[0], opened(preferred[0])
    for other in others:
        lead = other.stat().st_mtime_ns - source.stat().st_mtime_ns
        if lead < 0 or (lead == 0 and other.name == f"{source.stem}{INDEX_SUFFIX}"):
            continue
        with opened(other) as rival:
            if shared := rival.entries.keys() & reader.entries.keys():
                problem = f'{path} holds "{min(shared)}" in {source.name} and in the more recent {other.name}'
                if source.name != METADATA:
                    reader.close()
                    raise ShardingError(f"{problem}: name the one to load, such as {other}")
                warnings.warn(f"{problem}. The first is loaded: to get the other, pass {other}", stacklevel=2)
    return reader


def signature(path: Path) -> list[tuple]:
    """It changes when a save to `path` is committed."""
    stats = []
    for sources in _sources(path):
        for source in sources:
            with contextlib.suppress(OSError):
                stat = source.stat()
                stats.append((source, stat.st_ino, stat.st_mtime_ns, stat.st_size))
    return stats


def _lacks_index(files: list[Path]) -> bool:
    return len(files) > 1 and all(re.search(r"-\d{5}-of-\d{5}$", file.stem) for file in files)


def _names_a_file(path: Path) -> bool:
    if path.name in _PICKLED and path.is_file():
        return True
    return path.suffix.lower() == ".safetensors" or path.name.endswith(INDEX_SUFFIX) or path.name == METADATA


def _sources(path: Path) -> tuple[list[Path], list[Path]]:
    """The files that stand for a checkpoint: those of the kind that comes first, and the others."""
    if _names_a_file(path):
        return [path], []
    metadata = [path / METADATA] if (path / METADATA).exists() else []
    indexes, files = sorted(path.glob(f"*{INDEX_SUFFIX}")), set(path.glob("*.safetensors"))
    for index in indexes:
        with contextlib.suppress(ShardingError):  # it is reported if this index is opened
            files -= set(read_index(index).values())
    namesakes = sorted(file for file in files if file.with_suffix(INDEX_SUFFIX) in indexes)
    pickled = [path / name for name in _PICKLED if (path / name).is_file()]
    preferred = metadata or namesakes or indexes or sorted(files) or pickled[:1] or [path / METADATA]
    return preferred, sorted({*indexes, *files} - {*preferred})
