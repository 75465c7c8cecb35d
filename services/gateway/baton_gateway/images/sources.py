"""Gets an image's file from where a request says it is: in the request itself, or on an allowed host."""

import asyncio
import base64
import binascii
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import aiohttp
from yarl import URL

from baton_config.version import VERSION
from baton_gateway.errors import quoted
from baton_gateway.images.decoding import check_file_size
from baton_gateway.limits import IMAGE_FETCH_SECONDS, MAX_REDIRECTS, MAX_URL_LENGTH
from baton_wire.images import ImageError

_DATA_URL = re.compile(r"\s{0,256}data:([^,]{0,256}),", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s{0,256}[a-z][a-z0-9+.-]{0,32}:", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_REDIRECTS = (301, 302, 303, 307, 308)
_SEND_INLINE = "Send the image itself, as a data: URL"


class ImageSource(NamedTuple):
    url: str  # or bare base64
    param: str  # where the request has it

    @property
    def is_inline(self) -> bool:
        return bool(_DATA_URL.match(self.url) or not _OTHER_URL.match(self.url))


def read_inline(url: str) -> bytes:
    """Read a data: URL or bare base64. The media type is ignored, since clients often give the wrong one."""
    if header := _DATA_URL.match(url):
        if not header[1].lower().endswith("base64"):
            raise ImageError("The data: URL must be in base64, as in data:image/png;base64,iVBOR...")
        url = url[header.end() :]
    # Tools wrap lines, drop the padding, escape it for a URL, or use the URL-safe alphabet.
    digits = unquote(url).encode().translate(_URL_SAFE, delete=b" \t\r\n=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise ImageError(f"{quoted(url, 40)} is not valid base64. {_SEND_INLINE}.") from None


def check_url(text: str, domains: Sequence[str], base: URL | None = None) -> URL:
    """Return the URL if its host is allowed. What is checked is the very object that is then requested."""
    if len(text) > MAX_URL_LENGTH:
        raise ImageError(f"The URL has more than {MAX_URL_LENGTH:,} characters. {_SEND_INLINE}.")
    try:
        url = base.join(URL(text)) if base else URL(text.strip())
        host, port = (url.raw_host or "").lower().removesuffix("."), url.port
    except ValueError:
        raise ImageError(f"{quoted(text)} is not a valid URL. {_SEND_INLINE}.") from None
    subject = "The image's URL redirects to" if base else "The image's URL has"
    if url.scheme not in ("http", "https"):
        raise ImageError(
            f"{subject} the scheme {quoted(url.scheme)}, which Baton never opens. {_SEND_INLINE}."
        )
    name = f"[{host}]" if ":" in host else host
    if not any(
        own == allowed or (allowed.startswith("*.") and own.endswith(allowed[1:]))
        for allowed in domains
        for own in (name, f"{name}:{port}")
    ):
        raise ImageError(
            f"{subject} the host {quoted(name)}, which is not in --allowed-media-domains. "
            f"{_SEND_INLINE}, or serve with that host in the flag."
        )
    return url


async def download(text: str, domains: Sequence[str], on_bytes: Callable[[int], None]) -> bytes:
    """Fetch a file, with no proxy, cookie or compression. `on_bytes` is told of each piece that is kept."""
    url = check_url(text, domains)
    headers = {"User-Agent": f"baton/{VERSION}", "Accept-Encoding": "identity"}
    try:
        async with (
            asyncio.timeout(IMAGE_FETCH_SECONDS),
            aiohttp.ClientSession(
                headers=headers, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
            ) as session,
        ):
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _read_file(response, on_bytes)
                    url = check_url(response.headers["Location"], domains, url)
        problem = f"it redirects more than {MAX_REDIRECTS} times"
    except TimeoutError:
        problem = f"it took more than {IMAGE_FETCH_SECONDS:g} s"
    except ImageError:
        raise
    except (aiohttp.ClientError, ValueError) as error:
        problem = str(error)[:200]
    raise ImageError(f"The image could not be fetched from {url.host}: {problem}. {_SEND_INLINE}.")


async def _read_file(response: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise ImageError(f"{response.url.host} answered {response.status} for the image. Check its URL.")
    check_file_size(response.content_length or 0)
    pieces, size = [], 0
    async for piece in response.content.iter_any():
        check_file_size(size := size + len(piece))
        on_bytes(len(piece))
        pieces.append(piece)
    return b"".join(pieces)
