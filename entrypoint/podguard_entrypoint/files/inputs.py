"""The files that an input stands for."""

from __future__ import annotations

import posixpath
from typing import TYPE_CHECKING, Iterable

from ..protocol.buckets import InputSource
from .access import BucketError, Object
from .names import OWN_FOLDER
from .tree import folders_of, is_within

if TYPE_CHECKING:
    from .s3 import S3Client

_LONGEST_NAME = 255


class BadNameError(BucketError):
    pass


def files_of(store: S3Client, source: InputSource) -> dict[str, Object]:
    """Return each object by its name in the job's folder. Raises BucketError."""
    if not source.is_folder:
        found = store.find(source.url)
        return {source.path: found} if found else {}
    files = {}
    for stored in store.objects(source.url):
        name = stored.url[len(source.url) :]
        if source.is_of_a_run and is_within(name, OWN_FOLDER):
            continue
        if not stored.url.endswith("/"):  # which marks a folder
            place = posixpath.normpath(posixpath.join(source.path, *_parts(name, stored.url)))
            if place in files:
                raise BadNameError(f"{stored.url!r} would replace another object, as {place!r}")
            files[place] = stored
    if clash := file_in_the_way(files):
        raise BadNameError(f"{files[clash].url!r} is both an object and a folder")
    return files


def file_in_the_way(names: Iterable[str]) -> str | None:
    """Return a file whose name another needs for its folder."""
    files = set(names)
    return min(files & folders_of(files), default=None)


def _parts(name: str, url: str) -> list[str]:
    parts = name.split("/")
    if ".." in parts or parts[-1] == ".":
        raise BadNameError(f"the name of {url!r} leads outside its folder")
    if "\0" in name or any(len(part.encode()) > _LONGEST_NAME for part in parts):
        raise BadNameError(f"no file can have the name of {url!r}")
    return parts
