"""The Hugging Face hub on loopback: one dataset repository, and the store behind it."""

import json
import re
from urllib.parse import quote, unquote

from .server import Fault, Server

TOKEN = "hf_dummy"
ROOT = "hf://datasets/org/corpus"
_DOWNLOAD = re.compile(r"/datasets/org/corpus/resolve/[^/]+/(.*)")


class Hub:
    """Serves {name: bytes}. A download is a redirect to a signed link, as at the real hub.

    `refusal` is a function of a `Request` to the hub, which may give a `Fault`. Links that were
    signed before `expire_links` are refused.
    """

    def __init__(self, files):
        self.files, self.refusal, self.store_faults = files, lambda request: None, []
        self._links = {}
        self.front = Server({}, faults=self._answer)
        self.store = Server(self._links, faults=self._check_link)
        self.options = {"endpoint": self.front.url, "token": TOKEN}

    @property
    def api_calls(self):
        return [request for request in self.front.requests if request.path.startswith("/api/")]

    def expire_links(self):
        self._links.clear()

    def _check_link(self, request):
        if request.path not in self._links:
            return Fault(403)
        return self.store_faults.pop(0) if self.store_faults else None

    def _answer(self, request):
        path = unquote(request.path.partition("?")[0])
        if fault := self.refusal(request):
            return fault
        if request.headers.get("authorization", request.headers.get("Authorization")) != (
            f"Bearer {TOKEN}"
        ) or not re.match("(/api)?/datasets/org/corpus", path):
            return Fault(401, headers=[("X-Error-Code", "RepoNotFound")])
        if "/tree/main/" in path:
            return Fault(404, headers=[("X-Error-Code", "EntryNotFound")])
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": str(hash(data))}
                for name, data in self.files.items()
            ]
            return Fault(200, body=json.dumps(listing).encode())
        if path.startswith("/api/"):
            return Fault(200, body=b'{"id": "org/corpus"}')
        name = _DOWNLOAD.match(path)[1]
        if name not in self.files:
            return Fault(404, headers=[("X-Error-Code", "EntryNotFound")])
        signature = f"{len(self.front.requests)}~%2F"
        link = f"/blob?disposition=filename*%3DUTF-8%27%27{quote(name)}%3B&Signature={signature}"
        self._links[link] = self.files[name]
        return Fault(302, headers=[("Location", self.store.url + link)])

    def __enter__(self):
        return self

    def __exit__(self, *args):
        self.front.stop()
        self.store.stop()
