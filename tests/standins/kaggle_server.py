"""Kaggle's HTTP API, as far as this project uses it. A pushed script really runs, laid out as Kaggle lays it out."""

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import types
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

USER, KEY = "someone", "standInKaggleKey0123"
SESSION_SECONDS = {"NvidiaTeslaT4": 12 * 3600, "TpuV5E8": 9 * 3600}
# It stands for the index too: a package that it "installs" is only a version, and the code that runs is the host's.
_PIP = """
import pathlib, re, shutil, sys
image, (command, *words) = pathlib.Path(__file__).parents[1], sys.argv[1:]
for word in (word for word in words if not word.startswith("-")):
    name, version = re.split(r"[^\\w]", word)[0], word.rpartition("=")[2]
    for folder in [*image.glob(f"{name}-*.dist-info"), *image.glob(name)]:
        shutil.rmtree(folder)
    if command == "install":
        (about := image / f"{name}-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name}\\nVersion: {version}\\n")
"""
_SKIPPING_CLOCK = """
import os, time
time.monotonic = lambda real=time.monotonic: real() + 3600 * len(os.listdir("../skipped"))
"""
_TORCHVISION = """
import importlib.metadata
if importlib.metadata.version("torch") != "2.8.0+cpu":
    raise RuntimeError("operator torchvision::nms does not exist")
"""


def write_tpu_image(folder):
    """It has an older torch, a torchvision that works with that one alone, and packages that need either."""
    for name, version, needs, code in [
        ("torch", "2.8.0+cpu", "filelock", None),
        ("torch_xla", "2.8.0", "numpy", None),
        ("torchvision", "0.23.0+cpu", "torch (==2.8.0)", _TORCHVISION),
        ("timm", "1.0.20", "torchvision", "import torchvision"),
        ("bystander", "1.0", "torch>=2.0", ""),
        ("pip", "25.0", "setuptools", ""),
    ]:
        (about := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
        (about / "METADATA").write_text(f"Name: {name}\nVersion: {version}\nRequires-Dist: {needs}\n")
        if code is not None:
            (folder / name).mkdir()
            (folder / name / "__init__.py").write_text(code)
    (folder / "pip" / "__main__.py").write_text(_PIP)


@dataclass
class Kernel:
    request: dict
    folder: Path
    process: subprocess.Popen

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def skip_an_hour(self):
        """For the script alone, and not for the job that it has started."""
        (self.folder / "skipped" / str(time.time_ns())).touch()

    def events(self):
        """The log from its start, and then as it grows, as Kaggle streams that of a running kernel."""
        sent, running = 0, True
        while running:
            running, lines = self.process.poll() is None, self.log.split("\n")[:-1]
            yield from (json.dumps({"stream_name": "stdout", "data": f"{line}\n"}) for line in lines[sent:])
            sent = len(lines)
            time.sleep(0.05)
        yield "END_OF_LOG"

    def interrupt_training(self, number=signal.SIGTERM):
        (child,) = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        os.kill(int(child), number)


class KaggleStandIn:
    def __init__(self, folder):
        self.folder, self.kernels, self.datasets, self.pushed = folder, {}, {}, []
        self.hours_used, self.rejection, self.down = 0, None, False
        self.has_accelerator = True  # which is played by the CPU: the script is told to use that
        self.queued, self.private_bytes = False, 200e9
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
            if parts[:3] == ["kernels", "logs", "stream"]:
                return 200, self._log(self.kernels[parts[4]])
            if parts[1] == "CreateDataset" and (refusal := self._dataset_refusal(json.loads(body))):
                return 400, {"error": {"code": 400, "message": refusal}}
            return 200, getattr(self, parts[1])(json.loads(body))
        except KeyError:  # what does not exist is refused, like a bad login
            return 403, {}

    def _log(self, kernel):
        if kernel.process.poll() is None:
            return kernel.events()
        lines = [*kernel.log.splitlines(), "[NbConvertApp] Writing 300 bytes to __results__.html"]
        return [{"stream_name": "stdout", "data": f"{line}\n"} for line in lines]

    def _dataset_refusal(self, request):
        contents = [self._blobs[int(file["token"])][1] for file in request["files"]]
        if len(contents) > 50:
            return "A dataset may have 50 top-level files at most"
        contents += [content for files in self.datasets.values() for content in files.values()]
        return "Your private datasets exceed your quota" if sum(map(len, contents)) > self.private_bytes else None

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
        if not 0 < int(request["sessionTimeoutSeconds"]) < SESSION_SECONDS[request["machineShape"]]:
            return {"error": "The session timeout must be lower than the global maximum"}
        folder, script = self.folder / str(len(self.pushed)), request["text"]
        for source in request["datasetDataSources"]:
            (attached := folder / "input" / "datasets" / source).mkdir(parents=True)
            for name, content in self.datasets[source.split("/")[1]].items():
                (attached / name).write_bytes(content)
        for name in ("working", "tmp", "skipped"):
            (folder / name).mkdir()
        if self.has_accelerator:
            script = script.replace('"device": "cuda", "processes": 2', '"device": "cpu"')
            script = script.replace('"device": "cuda", "processes": 1', '"device": "cpu"')
            script = script.replace('"device": "xla"', '"device": "cpu"')
        (folder / "script.py").write_text(_SKIPPING_CLOCK + script)
        environment = {
            "PATH": os.environ["PATH"],
            "TMPDIR": str(folder / "tmp"),
            "OMP_NUM_THREADS": "1",
            "PIP_NO_INDEX": "1",
        }
        if request["machineShape"] == "TpuV5E8":
            write_tpu_image(folder / "image")
            environment["PYTHONPATH"] = str(folder / "image")
        with (folder / "log").open("wb") as log:
            options = {"cwd": folder / "working", "env": environment, "start_new_session": True}
            process = subprocess.Popen([sys.executable, folder / "script.py"], stdout=log, stderr=log, **options)
        self.kernels[request["slug"].split("/")[1]] = kernel = Kernel(request, folder, process)
        self.pushed.append(kernel)
        return {"ref": request["slug"]}

    def GetKernelSessionStatus(self, request):
        status = {None: "RUNNING", 0: "COMPLETE"}.get(self.kernels[request["kernelSlug"]].process.poll(), "ERROR")
        return {"status": "QUEUED" if self.queued else status}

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
        if isinstance(content, types.GeneratorType):
            self._stream(content)
            return
        kind = "application/octet-stream" if isinstance(content, bytes) else "application/json"
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _stream(self, events):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        with contextlib.suppress(ConnectionError):  # the reader leaves when it has seen enough
            for chunk in (f"data: {event}\n\n".encode() for event in events):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST = do_PUT = _respond

    def log_message(self, *_):
        pass
