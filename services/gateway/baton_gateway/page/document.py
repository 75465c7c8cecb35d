"""Inlines the files of `static/` into one HTML response.

A browser cannot attach an API key to a navigation, or to its requests for styles and scripts. So the page,
which holds no data, is self-contained, and is also the body of a browser's 401. It then asks for the key.
"""

import base64
import hashlib
import re
from importlib.resources import files

from aiohttp import web

_REFERENCES = {"style": r'<link rel="stylesheet" href="(.+?)">', "script": r'<script src="(.+?)"></script>'}


def _read(name: str) -> str:
    return files("baton_gateway.page").joinpath("static", name).read_text(encoding="utf-8")


class Page:
    def __init__(self) -> None:
        self._html = _read("index.html")
        policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
        for tag, pattern in _REFERENCES.items():
            hashes = [self._inline(tag, match) for match in re.finditer(pattern, self._html)]
            policy.append(f"{tag}-src {' '.join(hashes)}")
        self._headers = {"Content-Security-Policy": "; ".join(policy), "Cache-Control": "no-cache"}

    def _inline(self, tag: str, reference: re.Match[str]) -> str:
        """Inline a referenced file, and return the hash by which the Content-Security-Policy allows it."""
        text = _read(reference[1])
        self._html = self._html.replace(reference[0], f"<{tag}>{text}</{tag}>")
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    def response(self, status: int = 200) -> web.Response:
        return web.Response(text=self._html, status=status, content_type="text/html", headers=self._headers)

    async def serve(self, request: web.Request) -> web.Response:
        return self.response()
