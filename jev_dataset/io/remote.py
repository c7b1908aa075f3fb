"""Files at an address such as `hf://` or `s3://`: finding, reading and writing them, and reading them again offline."""

import json
import os
import random
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import unquote

import datasets
import fsspec
from filelock import FileLock
from huggingface_hub import CommitOperationAdd, HfApi, constants, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers

from ..display import note
from ..errors import warn
from .outputs import PathLike, digest_of, file_digest, is_address, staged, staged_file

Token = str | bool | None
Files = dict[str, list[str]]
Returned = TypeVar("Returned")
HUB_ADDRESS = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?/?(?P<path>.*)"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TRANSIENT = (409, 412, 429, 500, 502, 503, 504)  # the first two say that another commit came first
_ATTEMPTS = 20
_LONGEST_BACKOFF = 60


def _revision_in(place: re.Match[str]) -> str | None:
    return place["revision"] and unquote(place["revision"])


def filesystem(address: str, token: Token = None) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of an address or a local path, and the path within it."""
    options = {"endpoint": datasets.config.HF_ENDPOINT, "token": token} if address.startswith("hf://") else {}
    try:
        return fsspec.url_to_fs(address, **options)
    except ImportError as error:
        raise OSError(f"{address} cannot be reached: {error}") from None


def open_for_ranges(address: str, token: Token = None) -> IO[bytes]:
    """Open a file so that only the bytes which are read get fetched."""
    if not is_address(address):
        return open(address, "rb")
    system, path = filesystem(address, token)
    return system.open(path, "rb", cache_type="none")


def size_of(address: str, token: Token = None) -> int:
    system, path = filesystem(address, token) if is_address(address) else (None, address)
    return (system.size(path) or 0) if system else os.path.getsize(path)


def read_text(address: str, token: Token = None) -> str | None:
    """Return a small file's text, or None if there is no such file. One on the Hub is cached, and costs no API call."""
    try:
        if place := HUB_ADDRESS.fullmatch(address):
            where: dict[str, Any] = {"repo_type": "dataset", "revision": _revision_in(place)}
            address = HfApi(token=token).hf_hub_download(place["repo"], place["path"], **where)
        with open_for_ranges(address, token) as file:
            return file.read().decode("utf-8-sig")
    except (FileNotFoundError, NotADirectoryError, EntryNotFoundError) as error:
        if isinstance(error, LocalEntryNotFoundError) and not constants.HF_HUB_OFFLINE:
            raise  # the Hub did not answer, so the file may well be there
        return None


def content_digest(address: str, token: Token = None) -> str:
    """Return what identifies a file's content. A remote file is not fetched, since its store knows a checksum."""
    if not is_address(address):
        return file_digest(address)
    system, path = filesystem(address, token)
    about = system.info(path)
    return next((str(about[key]) for key in ("blob_id", "ETag", "etag") if about.get(key)), None) or system.ukey(path)


def commit_of(address: str) -> str | None:
    """Return the commit that an address on the Hub is pinned to."""
    place = HUB_ADDRESS.fullmatch(address)
    return place["revision"] if place and _COMMIT.fullmatch(place["revision"] or "") else None


class Pins:
    """Pins addresses on the Hub to a commit, since caches go on serving an older file that has the same address.

    Each branch is looked up once, which also keeps all of its files at one commit.
    """

    def __init__(self, token: Token = None) -> None:
        self._token = token
        self._commits: dict[tuple[str, str | None], str | None] = {}

    def __call__(self, address: str, revision: str | None = None) -> str:
        if not (place := HUB_ADDRESS.fullmatch(address)):
            return address
        branch = (place["repo"], revision or _revision_in(place))
        if _COMMIT.fullmatch(branch[1] or ""):
            self._commits[branch] = branch[1]
        elif branch not in self._commits:
            self._commits[branch] = HfApi(token=self._token).dataset_info(branch[0], revision=branch[1]).sha
        return f"hf://datasets/{place['repo']}@{self._commits[branch]}/{place['path']}".rstrip("/")


def retrying(attempt: Callable[[], Returned]) -> Returned:
    """Call the Hub again while it is busy or another commit comes first, after the wait that it asks for."""
    for number in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except HfHubHTTPError as error:
            if error.response.status_code not in _TRANSIENT:
                raise
            limit = parse_ratelimit_headers(error.response.headers)
            asked = error.response.headers.get("Retry-After", "")
            wait = int(asked) if asked.isdigit() else limit.reset_in_seconds if limit and not limit.remaining else 0
            if wait > _LONGEST_BACKOFF:
                note(f"The Hub asks for a pause of {wait:,} seconds.")
            time.sleep(wait + random.uniform(0, min(_LONGEST_BACKOFF, 2**number / 4)))
    return attempt()


def _upload(files: dict[str, Path], token: Token) -> None:
    """Put local files at their addresses: in one commit on the Hub, and elsewhere each whole and in their order."""
    places = list(filter(None, map(HUB_ADDRESS.fullmatch, files)))
    if places:
        additions = [CommitOperationAdd(place["path"], files[place.string]) for place in places]
        where: dict[str, Any] = {"repo_type": "dataset", "revision": _revision_in(places[0])}
        message = f"Add {places[-1]['path']}"
        retrying(
            lambda: HfApi(token=token).create_commit(places[0]["repo"], additions, commit_message=message, **where)
        )
        return
    for address, local in files.items():
        system, path = filesystem(address, token)
        folder = path.rpartition("/")[0]
        system.makedirs(folder, exist_ok=True)
        system.put_file(str(local), scratch := f"{folder}/.{uuid.uuid4().hex}.partial")
        system.mv(scratch, path)


def prepare_output(address: str, token: Token = None) -> None:
    """Make an output's repository on the Hub, as a private one, and its branch. A refusal then comes before the job."""
    if not (place := HUB_ADDRESS.fullmatch(address)):
        return
    api = HfApi(token=token)
    if not api.repo_exists(place["repo"], repo_type="dataset"):
        retrying(lambda: api.create_repo(place["repo"], repo_type="dataset", private=True, exist_ok=True))
        filesystem(address, token)[0].invalidate_cache()
    if (branch := _revision_in(place)) and not branch.startswith("refs/"):
        retrying(lambda: api.create_branch(place["repo"], branch=branch, repo_type="dataset", exist_ok=True))


@contextmanager
def published(output: PathLike, token: Token = None, last: str = "") -> Iterator[Path]:
    """Yield a path to write a file or a flat folder to, which goes to `output` if the block ends without an error.

    The output is local or at any address. Where a folder cannot appear at once, its file `last` comes last.
    """
    address = os.fspath(output)
    if not is_address(address):
        with staged(output) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, address.rpartition("/")[2])
        yield path
        inside = sorted(path.iterdir(), key=lambda file: file.name == last) if path.is_dir() else []
        _upload({f"{address}/{file.name}": file for file in inside} or {address: path}, token)
    filesystem(address, token)[0].invalidate_cache()


def names_in(folder: str, token: Token = None) -> list[str]:
    """Return what a local or remote folder holds now."""
    system, root = filesystem(folder, token)
    if not commit_of(folder):
        system.invalidate_cache(root)
    try:
        return sorted(os.path.basename(path) for path in system.ls(root, detail=False))
    except FileNotFoundError:
        return []


def mirrored(folder: str, token: Token = None) -> Path:
    """Return a copy of a remote folder in the cache of `datasets`. It is fetched again only if it changes."""
    folder = Pins(token)(folder.rstrip("/"))
    system, root = filesystem(folder, token)
    system.invalidate_cache(root)
    names = [path.removeprefix(root).lstrip("/") for path in system.find(root)]
    digest = digest_of(f"{name} {content_digest(f'{folder}/{name}', token)}".encode() for name in names)
    copy = Path(datasets.config.HF_DATASETS_CACHE, "jev-mirrors", digest)
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            with staged(copy) as path:
                system.get([f"{root}/{name}" for name in names], [str(path / name) for name in names])
    return copy


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE)


def _downloaded(address: str) -> str:
    place = HUB_ADDRESS.fullmatch(address)
    cached = place and try_to_load_from_cache(place["repo"], place["path"], None, place["revision"], "dataset")
    return cached if isinstance(cached, str) else ""


def remembered(source: list[str | None], find: Callable[[], Files]) -> Files:
    """Return the lists of files that `find` gives. Offline, return the local copies of what it gave last time."""
    path = Path(datasets.config.HF_DATASETS_CACHE, "jev-sources", f"{digest_of([json.dumps(source).encode()])}.json")
    if not is_offline():
        files = find()
        with suppress(OSError), staged_file(path) as scratch:  # a cache that cannot be written must not stop a stream
            scratch.write_text(json.dumps(files), encoding="utf-8")
        return files
    files = json.loads(path.read_bytes()) if path.exists() else {}
    local = {split: paths for split, urls in files.items() if all(paths := list(map(_downloaded, urls)))}
    if not local:
        raise FileNotFoundError(f"{source[0]}: no such file or folder, and offline it is not a cached Hub data set")
    if missing := [split for split in files if split not in local]:
        warn(f"Offline, these splits of {source[0]} are not read, as they were never downloaded: {', '.join(missing)}")
    return local
