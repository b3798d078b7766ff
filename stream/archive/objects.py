"""Where an archive's objects lie: a folder, or a prefix in an S3 bucket."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from pathlib import Path
from typing import Protocol

from stepseal.core.errors import ConfigurationError, LogUnavailable
from stepseal.files import lock, publish, sync
from stepseal.installation import needing_extra

_BUCKET = re.compile(r"s3://([a-z0-9][a-z0-9._-]*)((?:/[^/?#\s]+)*)/?", re.IGNORECASE)


class Objects(Protocol):
    location: str

    def get(self, name: str) -> tuple[bytes, str] | None:
        """The bytes, and a tag that changes with them."""

    def put(self, name: str, data: bytes) -> None:
        """Durably, under a name that was never used."""

    def swap(self, name: str, data: bytes, tag: str | None) -> None:
        """Atomically, and only if the object still has this tag; with None, only if there is none.

        Read it to learn whether it did: an answer can be lost, and the retry is then refused.
        """

    def names(self, folder: str) -> list[str]: ...

    def delete(self, name: str) -> None: ...


def open_objects(location: str, timeout_s: float) -> Objects:
    if match := _BUCKET.fullmatch(location):
        return Bucket(match[1], match[2].lstrip("/"), timeout_s)
    if "://" in location or location.lower().startswith("s3:"):
        raise ConfigurationError("an archive is a folder or s3://bucket/prefix; credentials go in the AWS_* variables")
    return Folder(Path(location).expanduser().resolve(), timeout_s)


class Folder:
    def __init__(self, path: Path, timeout_s: float) -> None:
        self.location, self._path, self._timeout_s = str(path), path, timeout_s

    def get(self, name: str) -> tuple[bytes, str] | None:
        with self._errors(), suppress(FileNotFoundError):
            return (data := (self._path / name).read_bytes()), sha256(data).hexdigest()
        return None

    def put(self, name: str, data: bytes) -> None:
        with self._errors():
            (path := self._path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            sync(path, path.parent)

    def swap(self, name: str, data: bytes, tag: str | None) -> None:
        with self._errors(), lock(self._path / "swap.lock", self._timeout_s):
            if ((found := self.get(name)) and found[1]) != tag:
                return
            (draft := self._path / "swap.new").write_bytes(data)
            sync(self._path, self._path.parent)
            publish(draft, self._path / name)

    def names(self, folder: str) -> list[str]:
        with self._errors(), suppress(FileNotFoundError):
            return [f"{folder}/{path.name}" for path in (self._path / folder).iterdir()]
        return []

    def delete(self, name: str) -> None:
        with self._errors():
            (path := self._path / name).unlink(missing_ok=True)
            sync(path.parent)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = ConfigurationError if isinstance(error, PermissionError | NotADirectoryError) else LogUnavailable
            raise kind(f"can't use the archive in {self.location}: {error.strerror or error}") from None


class Bucket:
    """The endpoint, region and credentials come from the usual AWS_* variables."""

    def __init__(self, bucket: str, prefix: str, timeout_s: float) -> None:
        self.location = f"s3://{bucket}/{prefix}".rstrip("/")
        with needing_extra("lake", "an archive on S3"):
            from obstore import exceptions
            from obstore.store import S3Store
        self._exceptions = exceptions
        with self._errors():
            # Giving client options here would discard those in the environment, such as AWS_ALLOW_HTTP.
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=timeout_s)},
            )

    def get(self, name: str) -> tuple[bytes, str] | None:
        with self._errors(), suppress(FileNotFoundError):
            found = self._store.get(name)
            tag = found.meta["e_tag"] or ""
            return bytes(found.bytes()), tag
        return None

    def put(self, name: str, data: bytes) -> None:
        with self._errors():
            self._store.put(name, data, use_multipart=False)  # An upload in parts that is killed leaves hidden parts.

    def swap(self, name: str, data: bytes, tag: str | None) -> None:
        with self._errors(), suppress(self._exceptions.PreconditionError, self._exceptions.AlreadyExistsError):
            self._store.put(name, data, mode="create" if tag is None else {"e_tag": tag})

    def names(self, folder: str) -> list[str]:
        with self._errors():
            return [each["path"] for page in self._store.list(folder) for each in page]

    def delete(self, name: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._store.delete(name)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        known = self._exceptions
        try:
            yield
        except (known.BaseError, OSError) as error:
            refused = isinstance(error, known.PermissionDeniedError | known.UnauthenticatedError | FileNotFoundError)
            why = str(error).partition("\n\nDebug source")[0]
            raise (ConfigurationError if refused else LogUnavailable)(
                f"can't use the archive in {self.location}: {why}"
            ) from None
