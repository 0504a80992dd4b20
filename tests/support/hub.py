"""A Hugging Face hub on this machine, which serves one folder as one repository."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub

REPOSITORY = "owner/model-GGUF"
COMMIT = "c0" * 20


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        folder, path = self.server.folder, unquote(urlsplit(self.path).path)
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        name = path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")[2]
        status, body = 404, b""
        if self.server.down:
            status = 400  # The client would retry after a 5xx.
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}
            status, body = 200, json.dumps(info).encode()
        elif name in files:
            status, body = 200, files[name].read_bytes()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # A client may want only the opening.
                self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815


def use_in_this_process(server, folder, monkeypatch):
    """With empty caches in that folder."""
    constants = huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(folder / "assets"))
    monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi().model_info)


@contextlib.contextmanager
def serving(folder):
    """Setting `down` on what this gives makes every request fail."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.down = folder, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
