"""Kaggle's HTTP API, as far as this project uses it. A pushed script really runs, laid out as Kaggle lays it out."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

USER, KEY = "someone", "standInKaggleKey0123"


@dataclass
class Kernel:
    request: dict
    folder: Path
    process: subprocess.Popen

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def interrupt_training(self):
        (child,) = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        os.kill(int(child), signal.SIGTERM)


class KaggleStandIn:
    def __init__(self, folder):
        self.folder, self.kernels, self.datasets, self.pushed = folder, {}, {}, []
        self.hours_used, self.rejection, self.down = 0, None, False
        self.has_accelerator = True  # which is played by the CPU: the script is told to use that
        self._blobs = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.kaggle = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"KAGGLE_API_ENDPOINT": self.url, "KAGGLE_USERNAME": USER, "KAGGLE_KEY": KEY}
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for kernel in self.pushed:
            if kernel.process.poll() is None:
                os.killpg(kernel.process.pid, signal.SIGKILL)
            kernel.process.wait()

    def answer(self, request, body):
        kind, *parts = request.path.strip("/").split("/")
        if self.down:
            return 503, {}
        if kind == "blob":
            self._blobs[int(parts[0])][1] = body
            return 200, {}
        if kind == "output":
            return 200, self.kernels[parts[0]].folder.joinpath("working", *parts[1:]).read_bytes()
        if request.headers["Authorization"] != "Basic " + base64.b64encode(f"{USER}:{KEY}".encode()).decode():
            return 403, {}
        try:
            return 200, getattr(self, parts[1])(json.loads(body))
        except KeyError:  # what does not exist is refused, like a bad login
            return 403, {}

    def GetAcceleratorQuotaStatistics(self, _):
        quota = {"timeUsed": f"{self.hours_used * 3600}.0s", "totalTimeAllowed": "108000.0s"}
        refresh = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3 * 86400))
        return {"quotaRefreshTime": refresh, "gpuQuota": quota, "tpuQuota": quota}

    def StartBlobUpload(self, request):
        self._blobs.append([request["name"], None])
        return {"token": str(len(self._blobs) - 1), "createUrl": f"{self.url}/blob/{len(self._blobs) - 1}"}

    def CreateDataset(self, request):
        assert request["isPrivate"]
        self.datasets[request["slug"]] = dict(self._blobs[int(file["token"])] for file in request["files"])
        return {"status": "ok"}

    def GetDatasetStatus(self, request):
        return self.datasets[request["datasetSlug"]] and {"status": "READY"}

    def DeleteDataset(self, request):
        del self.datasets[request["datasetSlug"]]
        return {}

    def SaveKernel(self, request):
        if self.rejection:
            return {"error": self.rejection}
        folder, script = self.folder / str(len(self.pushed)), request["text"]
        for source in request["datasetDataSources"]:
            (attached := folder / "input" / "datasets" / source).mkdir(parents=True)
            for name, content in self.datasets[source.split("/")[1]].items():
                (attached / name).write_bytes(content)
        for name in ("working", "tmp"):
            (folder / name).mkdir()
        if self.has_accelerator:
            script = script.replace('"device": "cuda", "processes": 2', '"device": "cpu"')
        (folder / "script.py").write_text(script)
        environment = {
            "PATH": os.environ["PATH"],
            "TMPDIR": str(folder / "tmp"),
            "OMP_NUM_THREADS": "1",
            "PIP_NO_INDEX": "1",
        }
        with (folder / "log").open("wb") as log:
            options = {"cwd": folder / "working", "env": environment, "start_new_session": True}
            process = subprocess.Popen([sys.executable, folder / "script.py"], stdout=log, stderr=log, **options)
        self.kernels[request["slug"].split("/")[1]] = kernel = Kernel(request, folder, process)
        self.pushed.append(kernel)
        return {"ref": request["slug"]}

    def GetKernelSessionStatus(self, request):
        return {
            "status": {None: "RUNNING", 0: "COMPLETE"}.get(self.kernels[request["kernelSlug"]].process.poll(), "ERROR")
        }

    def ListKernelSessionOutput(self, request):
        root = (kernel := self.kernels[slug := request["kernelSlug"]]).folder / "working"
        names = [p.relative_to(root).as_posix() for p in root.rglob("*") if p.is_file() and kernel.process.poll() == 0]
        return {"files": [{"fileName": name, "url": f"{self.url}/output/{slug}/{name}"} for name in names]}

    def DeleteKernel(self, request):
        shutil.rmtree(self.kernels.pop(request["kernelSlug"]).folder / "working")
        return {}


class _Handler(BaseHTTPRequestHandler):
    def _respond(self):
        status, content = self.server.kaggle.answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
        kind = "application/octet-stream" if isinstance(content, bytes) else "application/json"
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = _respond

    def log_message(self, *_):
        pass
