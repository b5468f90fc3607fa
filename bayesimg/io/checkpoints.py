"""Store the results of a run's blocks on disk, so that it can be sharded, resumed and merged."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from bayesimg import __version__
from bayesimg.arrays import Arrays
from bayesimg.errors import InputError, ShardWritten
from bayesimg.io import sources
from bayesimg.io.shards import (
    SHARD_DIRECTORY,
    DamagedArchiveError,
    JobDescription,
    Manifest,
    ShardArchive,
    get_shard_path,
    open_all_shards,
    write_archive,
)
from bayesimg.logs import get_logger

log = get_logger(__name__)

type BlockComputer = Callable[[Sequence[int]], Iterator[Arrays]]
# The interval between checkpoints is half the elapsed time, within these bounds.
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 2.0, 60.0


@dataclass(eq=False)
class DirectoryCheckpointStore:
    """The shards and checkpoints in an output directory."""

    directory: Path
    command: str
    options: dict[str, str]
    argv: list[str]
    shard: tuple[int, int] | None = None
    resume: bool = False
    merging: bool = False
    overwrite: bool = False
    prefix: str = ""  # of the run's files, where runs share the directory
    _block_count: int = 0
    _merged_shards: list[ShardArchive] = field(default_factory=list)

    @property
    def is_sharded(self) -> bool:
        """Whether this run computes only some of the blocks."""
        return self.shard is not None

    @cached_property
    def _manifest(self) -> Manifest:
        checksums = {str(file.path): file.get_checksum() for file in sources.list_inputs()}
        job = JobDescription(self.command, __version__, self.options, checksums, self._block_count)
        return Manifest(job, self.shard, self.argv, str(Path.cwd()))

    @property
    def _checkpoint_directory(self) -> Path:
        owner = "{}-of-{}".format(*self.shard) if self.shard else self.command
        return self.directory / SHARD_DIRECTORY / f"checkpoints-{self.prefix}{owner}"

    def _describe_mismatch(self, archive: ShardArchive) -> str | None:
        job = archive.manifest.job
        return self._manifest.job.describe_difference(job, compare_version=not self.merging)

    def _check_archive(self, archive: ShardArchive, advice: str) -> None:
        if cause := self._describe_mismatch(archive):
            raise InputError(f"{archive.path} is from another run: {cause}. {advice}")

    def check_merged_options(self) -> None:
        """In a merge, compare the options now, since an option file may name a model to execute."""
        if self.merging:
            self._merged_shards = open_all_shards(self.directory)
            job = self._merged_shards[0].manifest.job
            if cause := replace(job, options=self.options).describe_difference(job):
                raise InputError(f"{self._merged_shards[0].path} is from another run: {cause}")

    def _open_archives(self) -> list[ShardArchive]:
        """Return the stored results that this run may use. A corrupt file is computed again."""
        if self.merging:
            self._check_archive(self._merged_shards[0], "Restore the input, or rerun the shards")
            return self._merged_shards
        shard_path = get_shard_path(self.directory, self.shard) if self.shard else None
        if shard_path and shard_path.exists() and not self.overwrite:
            with contextlib.suppress(DamagedArchiveError):
                archive = ShardArchive(shard_path)
                self._check_archive(archive, "Choose another directory, or pass `overwrite`")
                if self.resume:
                    return [archive]
        archives = []
        for path in sorted(self._checkpoint_directory.glob("*.zip")):
            with contextlib.suppress(DamagedArchiveError):
                archives.append(ShardArchive(path))
        if self.resume:
            for archive in archives:
                self._check_archive(archive, "Omit `resume` to start again")
        elif any(map(self._describe_mismatch, archives)):
            shutil.rmtree(self._checkpoint_directory)
            return []
        return archives

    def _compute_blocks(self, indices: Sequence[int], compute: BlockComputer) -> Iterator[Arrays]:
        start_time = checkpoint_time = time.monotonic()
        unsaved: list[tuple[int, Arrays]] = []
        for index, result in zip(indices, compute(indices), strict=True):
            unsaved.append((index, result))
            now = time.monotonic()
            interval = max((now - start_time) / 2, _MIN_INTERVAL_SECONDS)
            if now - checkpoint_time > min(interval, _MAX_INTERVAL_SECONDS):
                path = self._checkpoint_directory / f"{unsaved[0][0]}.zip"
                write_archive(path, self._manifest, unsaved)
                unsaved, checkpoint_time = [], time.monotonic()
            yield result

    def _iterate_results(self, indices: range, compute: BlockComputer) -> Iterator[Arrays]:
        archives = {index: each for each in self._open_archives() for index in each.block_indices}
        missing = [index for index in indices if index not in archives]
        if self.merging and missing:
            raise InputError(f"the shards in {self.directory} lack {len(missing)} of their blocks")
        if archives and not self.merging:
            stored_count = len(indices) - len(missing)
            log.info("resuming: %d of %d blocks are stored", stored_count, len(indices))
        computed = self._compute_blocks(missing, compute)
        for index in indices:
            yield archives[index].read_block(index) if index in archives else next(computed)
        next(computed, None)

    def load_or_compute_blocks(self, block_count: int, compute: BlockComputer) -> Iterator[Arrays]:
        """Yield every block's result. A shard writes its own instead, and raises `ShardWritten`."""
        self._block_count = block_count
        if self.shard is None:
            return self._iterate_results(range(block_count), compute)
        if pipes := [file.path for file in sources.list_inputs() if not file.is_regular]:
            raise InputError(
                f"`shard`: the input {pipes[0]} is a pipe, which the merge could not read again; "
                "pass a file"
            )
        indices = range(self.shard[0] - 1, block_count, self.shard[1])
        path = get_shard_path(self.directory, self.shard)
        # Every check comes before the first result, and so before anything is written.
        results = self._iterate_results(indices, compute)
        results = itertools.chain(list(itertools.islice(results, 1)), results)
        write_archive(path, self._manifest, zip(indices, results, strict=True))
        shutil.rmtree(self._checkpoint_directory, ignore_errors=True)
        raise ShardWritten(path)

    def clear(self) -> None:
        """Remove the checkpoints and merged shards, once the outputs are written."""
        shutil.rmtree(self._checkpoint_directory, ignore_errors=True)
        for archive in self._merged_shards:
            archive.path.unlink()
            for staging_directory in archive.path.parent.glob(f".{archive.path.stem}.*"):
                shutil.rmtree(staging_directory, ignore_errors=True)
        with contextlib.suppress(OSError):
            (self.directory / SHARD_DIRECTORY).rmdir()
