"""Reads a request's body within its limits."""

import asyncio
import gzip
import io
import sys
import zlib

from starlette.exceptions import HTTPException
from starlette.requests import Request

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MOST_BYTES = 4 << 20
_SECONDS = 30
_DECODERS = {"gzip": gzip.open, "zstd": zstd.open}


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise HTTPException(413, f"the body passes the limit of {MOST_BYTES >> 20} MiB")


async def _received(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        _check_size(len(body) + len(part))
        body += part
    return bytes(body)


async def read_body(request: Request) -> bytes:
    encoding = request.headers.get("content-encoding", "").strip().lower().removeprefix("identity")
    if encoding and encoding not in _DECODERS:
        raise HTTPException(415, f"a body may be compressed with {' or '.join(_DECODERS)}")
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        body = await asyncio.wait_for(_received(request), _SECONDS)
        if encoding:
            with _DECODERS[encoding](io.BytesIO(body)) as file:  # type: ignore[operator]
                _check_size(len(body := file.read(MOST_BYTES + 1)))
    except asyncio.TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {_SECONDS} seconds") from None
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise HTTPException(400, f"the body is not valid {encoding}") from None
    return body
