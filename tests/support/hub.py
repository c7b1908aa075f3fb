"""A Hub on loopback, with just the routes that the real client uses to push and to read.

It notes every request, refuses a commit whose parent is not the head, and can be told to fail or to act before one.
"""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


def _sha(data):
    return hashlib.sha1(data).hexdigest()


class Repository:
    def __init__(self, private=False):
        self.commits, self.branches, self.sizes, self.private, self.gated = {}, {}, [], private, False
        self.commit({})

    def commit(self, files, branch="main"):
        sha = self.branches[branch] = _sha(repr((id(self), len(self.commits), files)).encode())
        self.commits[sha] = files
        return sha

    def at(self, revision):
        sha = self.branches.get(revision or "main", revision)
        return sha, self.commits.get(sha)

    @property
    def head(self):
        return self.branches["main"]

    @property
    def files(self):
        return self.commits[self.head]

    def put(self, files):
        self.commit(
            {**self.files, **{name: text.encode() if isinstance(text, str) else text for name, text in files.items()}}
        )


def _listing(files):
    folders = {path.rsplit("/", depth)[0] for path in files for depth in range(1, path.count("/") + 1)}
    return [{"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)] + [
        {"type": "file", "path": path, "size": len(data), "oid": _sha(data)} for path, data in sorted(files.items())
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

    def missing(self, code, **headers):
        self.reply({"error": code}, 404, X_Error_Code=code, **headers)

    def route(self):
        url, hub = urlsplit(self.path), self.server
        path, body = url.path, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.calls += [path] * path.startswith("/api/")
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repos.setdefault(name, Repository(bool(asked.get("private") or asked.get("visibility") == "private")))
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
            hub.uploaded.append(len(body))
            return self.reply({})
        found = re.fullmatch(r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path)
        is_allowed = hub.token is None or self.headers.get("Authorization") == f"Bearer {hub.token}"
        if not found or found[1] not in hub.repos or not is_allowed:
            return self.missing("RepoNotFound")
        name, action, revision, rest = map(unquote, found.groups())
        repository = hub.repos[name]
        if action == "branch":
            repository.branches.setdefault(revision, repository.head)
            return self.reply({})
        sha, files = repository.at(revision)
        if files is None:
            return self.missing("RevisionNotFound")
        if action in ("", "revision"):
            siblings = [{"rfilename": file} for file in files]
            return self.reply({"id": name, "sha": sha, "gated": repository.gated, "siblings": siblings})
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
            oids = {file: hashlib.sha256(files[file]).hexdigest() for file in files if modes.get(file) == "lfs"}
            listed = [
                {"path": file, "uploadMode": mode, "shouldIgnore": False, "oid": oids.get(file)}
                for file, mode in modes.items()
            ]
            return self.reply({"files": listed})
        if action == "commit":
            if status := hub.before_commit():
                return self.reply({"error": "Not now"}, status, Retry_After=0)
            with hub.lock:
                return self.commit(name, revision, body, "create_pr" in url.query)
        if action == "resolve" and (status := hub.before_read(rest)):
            return self.reply({"error": "Not now"}, status)
        if action != "resolve" or rest not in files:
            return self.missing("EntryNotFound", X_Repo_Commit=sha)
        data, status = files[rest], 200
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            data, status = data[int(span[1]) : int(span[2] or len(data)) + 1], 206
        hub.fetched += [(rest, len(data))] * (self.command == "GET")
        return self.reply(data, status, ETag=f'"{_sha(files[rest])}"', X_Repo_Commit=sha)

    def commit(self, name, branch, body, creates_pr):
        repository = self.server.repos[name]
        head, files = repository.at(branch)
        header, *steps = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", head) != head:
            return self.reply({"error": "A commit has happened since"}, 412)
        files = dict(files)
        for step in steps:
            value = step["value"]
            if step["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif step["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif files.pop(value["path"], None) is None:
                return self.missing("EntryNotFound")
        number = len(repository.branches)
        sha = repository.commit(files, f"refs/pr/{number}" if creates_pr else branch)
        repository.sizes.append(len(steps))
        place = f"{self.server.url}/datasets/{name}"
        self.reply(
            {"commitUrl": f"{place}/commit/{sha}", "commitOid": sha, "pullRequestUrl": f"{place}/discussions/{number}"}
        )

    do_GET = do_HEAD = do_POST = do_PUT = route


class LoopbackHub(ThreadingHTTPServer):
    """`calls` are the API's, which the real Hub limits. `fetched` has each file that was read, with the bytes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.lock, self._thread = f"http://127.0.0.1:{self.server_port}", threading.Lock(), None

    def start_empty(self):
        self.repos, self.blobs, self.calls, self.fetched, self.uploaded = {}, {}, [], [], []
        self.token, self.before_commit, self.before_read = None, lambda: None, lambda name: None
        if self._thread is None:
            self._thread = threading.Thread(target=self.serve_forever, daemon=True)
            self._thread.start()

    def create(self, name, files):
        self.repos[name] = Repository()
        self.repos[name].put(files)
        return self.repos[name]
