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
_LARGE = (".safetensors", ".gguf", ".bin")
_FULL = "Private repository storage limit reached, please upgrade your plan to increase your private storage limit"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@dataclass
class Repo:
    private: bool = True
    commits: list = field(default_factory=lambda: [{}])
    stored: dict = field(default_factory=dict)
    """The large files by hash: the path of their first commit, if any, and their size. Only freeing removes one."""
    freed: set = field(default_factory=set)
    refs: dict = field(default_factory=dict)
    """The commits of refs besides main, such as refs/tags/v1."""
    rewritten: int = 0
    """So many commits have lost their hashes to a rewritten history."""

    @property
    def storage(self):
        return sum(size for _, size in self.stored.values())

    @property
    def files(self):
        return self.commits[-1]

    @property
    def sha(self):
        return f"{len(self.commits):040x}"

    def at(self, revision):
        if revision == "main":
            return self.files
        known = re.fullmatch("0{30}[0-9a-f]{10}", revision) and int(revision, 16) > self.rewritten
        return self.commits[int(revision, 16) - 1] if known else None


class HubStandIn:
    def __init__(self):
        self.repos, self.requests, self.faults_served = {}, [], []
        self.bytes_sent = 0
        self.fault = lambda method, path: None  # may return a status with which to refuse a request
        self.quota, self.refuses_at = float("inf"), "batch"  # or "object" or "commit": the Hub has all three ways
        self.limited_seconds, self.limited_path = 0, ""  # a rate limit, which only `sleep` brings nearer to its end
        self._objects, self._committing = {}, threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def sleep(self, seconds):
        self.limited_seconds = max(self.limited_seconds - seconds, 0)

    def answer(self, request):
        url = urlsplit(request.path)
        path, request.query = unquote(url.path), parse_qs(url.query)
        self.requests.append((request.command, path))
        if status := self.fault(request.command, path):
            self.faults_served.append(status)
            return status, {"error": "a fault"}, {"Retry-After": "0"} if status == 429 else {}
        if self.limited_seconds and self.limited_path in path:
            self.faults_served.append(429)
            return 429, {"error": "too many requests"}, {"RateLimit": f'"api";r=0;t={self.limited_seconds:.0f}'}
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        for pattern, route, needed in [
            (r"/api/whoami-v2", self._whoami, [TOKEN, READ_ONLY_TOKEN]),
            (r"/api/validate-yaml", lambda request: (200, {}, {}), None),
            (r"/api/repos/create", self._create, [TOKEN]),
            (rf"{_API}(?:/revision/(?P<revision>[^/]+))?", self._info, None),
            (rf"{_API}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", self._tree, None),
            (rf"{_API}/paths-info/(?P<revision>[^/]+)", self._paths_info, None),
            (rf"{_API}/refs", self._refs, None),
            (rf"{_API}/lfs-files", self._lfs_files, [TOKEN]),
            (rf"{_API}/lfs-files/batch", self._free, [TOKEN]),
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
            entry = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            large = {"lfs": {"oid": sha256(content), "size": len(content), "pointerSize": 130}}
            entries.append(entry | large if name.endswith(_LARGE) else entry)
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
        modes = {name: "lfs" if name.endswith(_LARGE) else "regular" for name in names}
        return 200, {"files": [{"path": n, "uploadMode": mode, "shouldIgnore": False} for n, mode in modes.items()]}, {}

    def _refs(self, request):
        refs = {"refs/heads/main": request.repo.sha} | request.repo.refs
        kinds = {"branches": "heads", "tags": "tags", "converts": "convert"}
        kinds |= {"pullRequests": "pr"} if "include_prs" in request.query else {}
        listed = [{"name": ref.split("/")[-1], "ref": ref, "targetCommit": sha} for ref, sha in refs.items()]
        return 200, {key: [r for r in listed if r["ref"].split("/")[1] == kind] for key, kind in kinds.items()}, {}

    def _lfs_files(self, request):
        files = [
            {"fileOid": oid, "oid": oid[:40], "size": size, "pushedAt": "2026-01-01T00:00:00.000Z"}
            | ({"filename": name} if name else {})
            for oid, (name, size) in request.repo.stored.items()
        ]
        return 200, files, {}

    def _free(self, request):
        """Like the Hub, it does not ask whether a path still has that content."""
        deletions, repo = json.loads(request.body)["deletions"], request.repo
        repo.freed |= set(deletions["sha"])
        repo.stored = {oid: file for oid, file in repo.stored.items() if oid not in repo.freed}
        if deletions["rewriteHistory"]:
            repo.rewritten = len(repo.commits)
            repo.commits.append(dict(repo.files))
        return 200, {}, {}

    def _is_full(self, more):
        return sum(repo.storage for repo in self.repos.values()) + sum(o["size"] for o in more) > self.quota

    def _lfs_batch(self, request):
        wanted = json.loads(request.body)["objects"]
        new = [o for o in wanted if o["oid"] not in request.repo.stored]
        if self._is_full(new) and self.refuses_at == "batch":
            return 403, {"error": _FULL}, {"X-Error-Message": _FULL}
        if self._is_full(new) and self.refuses_at == "object":
            return 200, {"objects": [o | {"error": {"code": 403, "message": _FULL}} for o in wanted]}, {}
        request.repo.stored = request.repo.stored | {o["oid"]: (None, o["size"]) for o in new}
        request.repo.freed -= {o["oid"] for o in new}
        asked = [o for o in wanted if o in new or o["oid"] not in self._objects]
        actions = {o["oid"]: {"actions": {"upload": {"href": f"{self.url}/lfs/{o['oid']}"}}} for o in asked}
        return 200, {"objects": [o | actions.get(o["oid"], {}) for o in wanted]}, {}

    def _lfs_put(self, request, oid):
        assert sha256(request.body) == oid
        self._objects[oid] = request.body
        return 200, {}, {}

    def _commit(self, request):
        with self._committing:
            return self._commit_alone(request)

    def _commit_alone(self, request):
        files, lines = dict(request.repo.files), list(map(json.loads, request.body.splitlines()))
        if len(lines) - 1 >= 100:  # the Hub only advises this, and times out at some larger number
            return 413, {"error": "A commit should have fewer than 100 files"}, {}
        large = {line["value"]["oid"]: line["value"] for line in lines if line["key"] == "lfsFile"}
        if large and self.refuses_at == "commit" and self._is_full([]):
            return 400, {"error": _FULL}, {}
        for line in lines:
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
        for oid, value in large.items():
            if oid in request.repo.stored and not request.repo.stored[oid][0]:
                request.repo.stored[oid] = value["path"], value["size"]
        request.repo.commits.append(files)
        return (
            200,
            {"commitUrl": f"{self.url}/{request.repo_id}/commit/{request.repo.sha}", "commitOid": request.repo.sha},
            {},
        )

    def _resolve(self, request, name):
        if (content := request.files.get(name)) is None or sha256(content) in request.repo.freed:
            return 404, {"error": "no such file"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": request.repo.sha}
        headers = {"ETag": f'"{sha256(content)}"', "X-Repo-Commit": request.repo.sha}
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            return 206, content[int(match[1]) : int(match[2] or len(content)) + 1], headers
        return 200, content, headers


class _Handler(BaseHTTPRequestHandler):
    def _respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.server.hub.answer(self)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        usual = {"Content-Length": str(len(content)), "RateLimit": '"api";r=499;t=280'}
        self.send_response(status)
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.hub.bytes_sent += len(content)
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = _respond

    def log_message(self, *_):
        pass
