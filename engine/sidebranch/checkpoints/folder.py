"""Finds a model's files, by folder or hub id."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from sidebranch.checkpoints.confinement import check_folder, check_name
from sidebranch.errors import ModelError, one_line

STORED_RECIPE = "reward.toml"
VALUE_HEAD = "value_head.safetensors"
_VALUE_HEADS = (VALUE_HEAD, "value_head.bin")

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", STORED_RECIPE, *_VALUE_HEADS]
# Offline, these files must be cached if the repository has them, or the model would load and give different scores.
# Any other missing file raises an error when it is read.
_DECISIVE_FILES = [
    *("config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *(STORED_RECIPE, *_VALUE_HEADS),
]


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def _read_listing(repository: str, revision: str | None) -> set[str] | None:
    """Returns the names of all of a commit's files, if the hub's cache has that list."""
    try:
        return {file.path for file in get_cached_repo_tree(repository, revision=revision)}
    except CachedRepoTreeNotFoundError:
        return None


class ModelFolder:
    """A model's files, in a folder or on the hub.

    Weights are fetched only when first needed, so a model that cannot run is refused before a long download.
    """

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
    ) -> None:
        self.name = os.fspath(model)
        self.trust_remote_code = trust_remote_code
        local = os.path.expanduser(self.name)
        self.is_local = os.path.exists(local)
        self.folder = Path(local) if self.is_local else self._fetch_small_files(revision)
        if not self.folder.is_dir():
            raise self.error("is a file; give the folder that holds config.json")
        if self.is_local and revision:
            raise self.error("is a folder, which has no revisions")
        with self._confining():
            if not trust_remote_code:
                check_folder(self.folder)

    @property
    def sources(self) -> list[Path]:
        """The folders that the model's scores depend on."""
        return [self.folder]

    @property
    def location(self) -> dict[str, str]:
        """The arguments of transformers' `from_pretrained` that name this model, at this commit."""
        name, commit = (str(self.folder), {}) if self.is_local else (self.name, {"revision": self.folder.name})
        return {"pretrained_model_name_or_path": name, **commit}

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.name}: {cause}")

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Wraps any exception in a `ModelError` that names `what`. Libraries raise many types for a bad file."""
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            raise self.error(f"cannot read {what}: {one_line(error)}") from error

    def read_json(self, file: str) -> Any:
        """Returns the file's parsed content, or None if there is no such file."""
        path = self._fetch(file) if "/" in file or file in (self._listing or ()) else self.folder / file
        with self.reading(file):
            return json.loads(path.read_bytes()) if path.is_file() else None

    def first_file(self, *names: str) -> Path | None:
        """Returns the first of `names` that the model has. Files on disk are preferred, so this works offline."""
        on_disk = [name for name in names if (self.folder / name).is_file()]
        return next((path for path in map(self._fetch, on_disk or names) if path.is_file()), None)

    def value_head_files(self) -> list[Path]:
        return [self.folder / name for name in _VALUE_HEADS if (self.folder / name).is_file()][:1]

    def stored_recipe(self) -> Path | None:
        """Returns the path of the model's reward.toml, or None if it has none.

        For a hub model with such a recipe, downloads the whole repository, since the recipe may name any file in it.
        """
        if not (self.folder / STORED_RECIPE).is_file():
            return None
        if not self.is_local:
            with self._downloading():
                self._snapshot(self.folder.name)
        return self.folder / STORED_RECIPE

    def _fetch(self, file: str) -> Path:
        with self._confining():
            if not self.trust_remote_code:
                check_name(file, "one of its files")
        if not self.is_local and not (self.folder / file).exists() and not self._is_known_to_lack(file):
            with self._downloading(file), suppress(RemoteEntryNotFoundError):
                # A snapshot's folder is named after its commit, so this file comes from the same commit as config.json.
                hf_hub_download(self.name, file, revision=self.folder.name)
        return self.folder / file

    def _is_known_to_lack(self, file: str) -> bool:
        """Returns whether the hub's cache records that this commit has no such file, which saves a request."""
        if self._listing is not None:
            return file not in self._listing
        cached = try_to_load_from_cache(self.name, file, revision=self.folder.name)
        return cached is not None and not isinstance(cached, str)

    @cached_property
    def _listing(self) -> set[str] | None:
        return None if self.is_local else _read_listing(self.name, self.folder.name)

    def _fetch_small_files(self, revision: str | None) -> Path:
        """Downloads the config, tokenizer and other small files, and returns their folder.

        As in transformers, all come from the commit that config.json resolved to, since a mirror may list a newer one.
        """
        with self._downloading():
            with suppress(EntryNotFoundError):  # An adapter has no config.
                config = hf_hub_download(self.name, "config.json", revision=revision, tqdm_class=_NoProgress)
                revision = Path(config).parent.name
            wanted = [*_SMALL_FILES, "*.py"] if self.trust_remote_code else _SMALL_FILES
            try:
                return self._snapshot(revision, allow_patterns=wanted, ignore_patterns="*/*", tqdm_class=_NoProgress)
            except LocalEntryNotFoundError:
                if not _read_listing(self.name, revision):
                    raise
            # The hub is unreachable. transformers caches only some of a repository's files, so require only those whose
            # absence would silently change the scores.
            return Path(
                snapshot_download(self.name, revision=revision, allow_patterns=_DECISIVE_FILES, local_files_only=True)
            )

    def _snapshot(self, revision: str | None, **options: Any) -> Path:
        """Downloads a snapshot, or uses the cached one when offline.

        huggingface-hub 1.x does not fall back to the cache by itself when the revision is a commit hash.
        """
        try:
            return Path(snapshot_download(self.name, revision=revision, **options))
        except (OfflineModeIsEnabled, httpx.ConnectError, httpx.TimeoutException):
            return Path(snapshot_download(self.name, revision=revision, local_files_only=True, **options))

    @contextmanager
    def _confining(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise self.error(str(error)) from None

    @contextmanager
    def _downloading(self, file: str | None = None) -> Iterator[None]:
        try:
            yield
        except HFValidationError as error:
            raise self.error("no such folder") from error
        except GatedRepoError as error:
            raise self.error("is gated; accept its terms on the hub, then run `hf auth login`") from error
        except RepositoryNotFoundError as error:
            raise self.error("no such folder, and no such model on the hub (or it is private)") from error
        except Exception as error:
            cause = f"its {file} is not cached" if file else "no such folder"
            raise self.error(f"{cause}, and the hub did not supply it: {one_line(error)}") from error
