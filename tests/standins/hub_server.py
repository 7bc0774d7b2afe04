"""The Hugging Face Hub's HTTP API, as far as this project uses it, with faults on request."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN, READ_ONLY_TOKEN = "hf_standInWriteToken", "hf_standInReadToken"
_REPO = r"(?P<repo>[^/]+/[^/]+)"
_API = rf"/api/(?:models|datasets)/{_REPO}"


@dataclass
class Repo:
    private: bool = True
    commits: list = field(default_factory=lambda: [{}])

    @property
    def files(self):
        return self.commits[-1]

    @property
    def sha(self):
        return f"{len(self.commits):040x}"

    def at(self, revision):
        if revision == "main":
            return self.files
        return self.commits[int(revision, 16) - 1] if re.fullmatch("0{30}[0-9a-f]{10}", revision) else None


class HubStandIn:
    def __init__(self):
        self.repos, self.requests, self.faults_served = {}, [], []
        self.fault = lambda method, path: None  # may return a status with which to refuse a request
        self._objects, self._committing = {}, threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request):
        url = urlsplit(request.path)
        path, request.query = unquote(url.path), parse_qs(url.query)
        self.requests.append((request.command, path))
        if status := self.fault(request.command, path):
            self.faults_served.append(status)
            return status, {"error": "a fault"}, {"Retry-After": "0"} if status == 429 else {}
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        for pattern, route, needed in [
            (r"/api/whoami-v2", self._whoami, [TOKEN, READ_ONLY_TOKEN]),
            (r"/api/validate-yaml", lambda request: (200, {}, {}), None),
            (r"/api/repos/create", self._create, [TOKEN]),
            (rf"{_API}(?:/revision/(?P<revision>[^/]+))?", self._info, None),
            (rf"{_API}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", self._tree, None),
            (rf"{_API}/paths-info/(?P<revision>[^/]+)", self._paths_info, None),
            (rf"{_API}/preupload/main", self._preupload, [TOKEN]),
            (rf"{_API}/commit/main", self._commit, [TOKEN]),
            (rf"/{_REPO}\.git/info/lfs/objects/batch", self._lfs_batch, [TOKEN]),
            (r"/lfs/(?P<oid>\w+)", self._lfs_put, None),
            (rf"(?:/datasets)?/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)", self._resolve, None),
        ]:
            if match := re.fullmatch(pattern, path):
                values = match.groupdict()
                if needed and token not in needed:
                    return 403 if token == READ_ONLY_TOKEN else 401, {"error": "not allowed"}, {}
                if "repo" in values:
                    request.repo_id, request.repo = values["repo"], self.repos.get(values.pop("repo"))
                    if not request.repo or (request.repo.private and token not in (TOKEN, READ_ONLY_TOKEN)):
                        return 404, {"error": "no such repo"}, {"X-Error-Code": "RepoNotFound"}
                    request.files = request.repo.at(values.pop("revision", None) or "main")
                    if request.files is None:
                        return 404, {"error": "no such revision"}, {"X-Error-Code": "RevisionNotFound"}
                return route(request, **values)
        return 404, {"error": f"the stand-in has no {path}"}, {}

    def _whoami(self, request):
        role = "read" if READ_ONLY_TOKEN in request.headers["Authorization"] else "write"
        return 200, {"name": "me", "orgs": [], "auth": {"accessToken": {"role": role}}}, {}

    def _create(self, request):
        body = json.loads(request.body)
        name = f"{body['organization']}/{body['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(private=body.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}, {}

    def _info(self, request):
        repo, siblings = request.repo, [{"rfilename": name} for name in request.files]
        sha = next(f"{number:040x}" for number, files in enumerate(repo.commits, 1) if files is request.files)
        return 200, {"id": request.repo_id, "sha": sha, "private": repo.private, "siblings": siblings}, {}

    def _entries(self, files):
        folders = {name[: match.start()] for name in files for match in re.finditer("/", name)}
        entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(folders)]
        for name, content in files.items():
            entries.append(
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            )
        return entries

    def _tree(self, request, folder):
        recursive = request.query.get("recursive", [""])[0].lower() == "true"
        pattern = (f"{re.escape(folder)}/" if folder else "") + (".+" if recursive else "[^/]+")
        entries = [entry for entry in self._entries(request.files) if re.fullmatch(pattern, entry["path"])]
        return (200, entries, {}) if entries or not folder else (404, {}, {"X-Error-Code": "EntryNotFound"})

    def _paths_info(self, request):
        paths = parse_qs(request.body.decode()).get("paths", [])
        return 200, [entry for entry in self._entries(request.files) if entry["path"] in paths], {}

    def _preupload(self, request):
        names = [file["path"] for file in json.loads(request.body)["files"]]
        modes = {name: "lfs" if name.endswith((".safetensors", ".gguf")) else "regular" for name in names}
        return 200, {"files": [{"path": n, "uploadMode": mode, "shouldIgnore": False} for n, mode in modes.items()]}, {}

    def _lfs_batch(self, request):
        wanted = json.loads(request.body)["objects"]
        return (
            200,
            {"objects": [o | {"actions": {"upload": {"href": f"{self.url}/lfs/{o['oid']}"}}} for o in wanted]},
            {},
        )

    def _lfs_put(self, request, oid):
        assert hashlib.sha256(request.body).hexdigest() == oid
        self._objects[oid] = request.body
        return 200, {}, {}

    def _commit(self, request):
        with self._committing:
            return self._commit_alone(request)

    def _commit_alone(self, request):
        files = dict(request.repo.files)
        for line in map(json.loads, request.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", request.repo.sha) != request.repo.sha:
                return 412, {"error": "a commit has happened since"}, {}
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self._objects[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
            elif key == "deletedFolder":
                files = {name: content for name, content in files.items() if not name.startswith(value["path"])}
        request.repo.commits.append(files)
        return (
            200,
            {"commitUrl": f"{self.url}/{request.repo_id}/commit/{request.repo.sha}", "commitOid": request.repo.sha},
            {},
        )

    def _resolve(self, request, name):
        if (content := request.files.get(name)) is None:
            return 404, {"error": "no such file"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": request.repo.sha}
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": request.repo.sha}
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            return 206, content[int(match[1]) : int(match[2] or len(content)) + 1], headers
        return 200, content, headers


class _Handler(BaseHTTPRequestHandler):
    def _respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.server.hub.answer(self)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = _respond

    def log_message(self, *_):
        pass
