"""A Hub on loopback, with just the routes that the real client uses to push and to read."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


def _sha(data):
    return hashlib.sha1(data).hexdigest()


class Repository:
    def __init__(self):
        self.commits, self.head, self.branches = {}, None, {}
        self.commit({})

    def commit(self, files, branch="main"):
        sha = self.branches[branch] = _sha(repr((len(self.commits), files)).encode())
        self.commits[sha], self.head = files, self.branches["main"]

    def at(self, revision):
        sha = self.branches.get(revision or "main", revision)
        return sha, self.commits.get(sha)


def _listing(files):
    folders = {path.rsplit("/", depth)[0] for path in files for depth in range(1, path.count("/") + 1)}
    return [{"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)] + [
        {"type": "file", "path": path, "size": len(data), "oid": _sha(data)} for path, data in files.items()
    ]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def missing(self, code):
        self.reply({"error": code}, 404, X_Error_Code=code)

    def route(self):
        url, hub = urlsplit(self.path), self.server
        path, body = unquote(url.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repos.setdefault(name, Repository())
            return self.reply({"url": f"{hub.url}/{'datasets/' * (asked.get('type') == 'dataset')}{name}"})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return self.reply(
                {"objects": [{**o, "actions": {"upload": {"href": f"{hub.url}/lfs/{o['oid']}"}}} for o in objects]}
            )
        if path.startswith("/lfs/"):
            hub.blobs[path[5:]] = body
            return self.reply({})
        found = re.fullmatch(r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path)
        if not found or found[1] not in hub.repos:
            return self.missing("RepoNotFound")
        name, action, revision, rest = found.groups()
        if action == "branch":
            hub.repos[name].branches.setdefault(revision, hub.repos[name].head)
            return self.reply({})
        sha, files = hub.repos[name].at(revision)
        if files is None:
            return self.missing("RevisionNotFound")
        if action in ("", "revision"):
            return self.reply(
                {"id": name, "sha": sha, "private": False, "siblings": [{"rfilename": file} for file in files]}
            )
        if action == "tree":
            prefix, deep = rest and rest + "/", "recursive=true" in url.query.lower()
            entries = [
                e
                for e in _listing(files)
                if e["path"].startswith(prefix) and (deep or "/" not in e["path"][len(prefix) :])
            ]
            return self.reply(entries) if entries or not rest else self.missing("EntryNotFound")
        if action == "paths-info":
            return self.reply([entry for entry in _listing(files) if entry["path"] in parse_qs(body.decode())["paths"]])
        if action == "preupload":
            modes = {
                file["path"]: "lfs" if file["path"].endswith((".parquet", ".safetensors")) else "regular"
                for file in json.loads(body)["files"]
            }
            return self.reply(
                {"files": [{"path": file, "uploadMode": mode, "shouldIgnore": False} for file, mode in modes.items()]}
            )
        if action == "commit":
            return self.commit(name, revision, dict(files), body)
        if action != "resolve" or rest not in files:
            return self.missing("EntryNotFound")
        data, headers = files[rest], {"ETag": f'"{_sha(files[rest])}"', "X_Repo_Commit": sha}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(data[int(span[1]) : int(span[2] or len(data)) + 1], 206, **headers)
        return self.reply(data, **headers)

    def commit(self, name, branch, files, body):
        for step in map(json.loads, body.splitlines()):
            value = step["value"]
            if step["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif step["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif step["key"] == "deletedFile":
                files = {path: data for path, data in files.items() if not fnmatch(path, value["path"])}
        repository = self.server.repos[name]
        repository.commit(files, branch)
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{repository.head}", "commitOid": repository.head})

    do_GET = do_HEAD = do_POST = do_PUT = route


@contextmanager
def loopback_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.blobs, server.url = {}, {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
