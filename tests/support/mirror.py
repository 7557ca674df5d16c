"""A company's mirror on loopback: a private CA, a password and faults, in front of our indexes."""

import re
import ssl
from http.server import BaseHTTPRequestHandler
from urllib.parse import urljoin, urlsplit

import requests
import trustme

from support.loopback import Server


class _Forwarder(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        mirror = self.server
        if self.headers.get("Authorization") != f"Basic {mirror.login}":
            return self.send_error(401)
        _, kind, rest = self.path.split("/", 2)
        url = mirror.files.get(rest) if kind == "files" else f"{mirror.sources[kind]}/{rest}"
        mirror.requests.append((self.path, self.headers.get("Range")))
        faults = next((row for part, row in mirror.faults.items() if part in self.path), [])
        fault = faults.pop(0) if faults else None
        if fault == 503 or url is None:
            return self.send_error(fault or 404)
        with mirror.client() as client:
            answer = client.get(url, headers={"Accept": "text/html"}, timeout=180)
        body, status = answer.content, answer.status_code
        if kind == "simple":
            body = re.sub(r'href="([^"#]+)', lambda m: mirror.link(url, m[1]), answer.text).encode()
            body = re.sub(rb' data-(core|dist-info)-metadata="[^"]*"', b"", body)
        elif kind == "conda" and (wanted := self.headers.get("Range")):
            body, status = body[int(wanted.removeprefix("bytes=")[:-1]) :], 206
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if kind == "simple" else "binary/any")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)
        return None

    do_HEAD = do_GET


class Mirror(Server):
    """`faults` maps a part of a path to what its next requests meet: 503 or "drop"."""

    client = requests.Session

    def __init__(self, folder, index, channel):
        super().__init__(folder, _Forwarder)
        self.sources = {"simple": index.rstrip("/"), "conda": channel}
        self.files, self.faults = {}, {}
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = self.url.replace("http:", "https:")
        self.ca = folder / "company.pem"
        authority.cert_pem.write_to_path(self.ca)

    def link(self, page, href):
        name = urlsplit(href).path.rpartition("/")[2]
        self.files[name] = urljoin(page, href)
        return f'href="../../files/{name}'
