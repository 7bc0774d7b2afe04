"""Modal's control plane, as far as this project uses it. The gRPC API is internal, hence modal's pin.

The client and the container's entry point are real. Retries, preemption, stopping and volumes are a
model of what Modal documents. The CPU plays a working GPU: such a container's job is given --device cpu.
"""

import asyncio
import contextlib
import hashlib
import itertools
import os
import pickle
import pickletools
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

from aiohttp import web
from grpclib import GRPCError, Status
from modal_proto import api_pb2 as pb

from tests.standins import forking
from tests.standins.modal_containers import Image
from tests.standins.modal_functions import Endpoint, Functions
from tests.standins.modal_maps import Maps
from tests.standins.modal_web import WebFunctions

BUILDER = "2025.06"
BLOCK_BYTES = 8 << 20
RATES = {"cpu_hour_cost": "0.04716", "mem_gib_hour_cost": "0.007992"} | {
    f"gpu_hour_cost_{gpu}": usd
    for gpu, usd in zip(
        ["t4", "l4", "a10g", "l40s", "a100_40gb", "a100_80gb", "h100", "h200", "b200"],
        ["0.5904", "0.7992", "1.1016", "1.9512", "2.0988", "2.4984", "3.9492", "4.5396", "6.2496"],
        strict=True,
    )
}


def _names_a_class(pickled):
    return any("GLOBAL" in opcode.name for opcode, _, _ in pickletools.genops(pickled))


class ModalStandIn(Functions, Maps, WebFunctions):
    _files = {}
    """By their hashes. Every stand-in has those that an earlier one got, so the source is not sent for each test."""

    def __init__(self, folder):
        self.folder = folder
        self.requests, self.containers, self.clients = [], [], []
        self.cuda_failures = 0
        """How many of the next GPU containers find no CUDA."""
        self.unpaid_gpus = ()
        """Those that are refused for want of a payment method."""
        self.rates = dict(RATES)
        """USD an hour, as the billing API names them."""
        self.billed_for_each_app = None
        """Without it, the account has no billing report."""
        self.paid_seconds = None
        """If set, a call that is paid until a time has only this long, from when its first container takes it."""
        self._paid_until = {}
        self.only_conductors = False
        """Whether every other call is ended before it starts."""
        self.secrets = {}
        """The account's named ones."""
        self._numbers = itertools.count(1)
        self._blobs, self._mounts, self._images, self._secrets, self._dict = {}, {}, {}, {}, {}
        self._apps, self._functions, self._calls = {}, {}, {}
        self._maps, self._sites, self._streams, self._web_servers = {}, {}, {}, []
        self._deployed, self._cancelled = {}, set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    # For tests

    @property
    def environment(self):
        """Under which Modal's client is logged in to this stand-in."""
        return os.environ | {
            "MODAL_SERVER_URL": self.url,
            "MODAL_STREAMS_URL": self.url,
            "MODAL_TOKEN_ID": "ak-test",
            "MODAL_TOKEN_SECRET": "as-test",
            "MODAL_CONFIG_PATH": str(self.folder / "modal.toml"),
            "HOME": str(self.folder),
        }

    def start(self, *arguments, cwd, env=None, program="modal"):
        """Start the real command, logged in to this stand-in."""
        words = [Path(sys.executable).with_name(program)] * (program != "python") + list(arguments)
        options = {"cwd": cwd, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        client = forking.python(*words, env=self.environment | (env or {}), torch=program == "python", **options)
        self.clients.append(client)
        return client

    def volume(self, name):
        """What has been committed."""
        return self._volume(f"vo-staticfire-{name}")

    def started(self, function_name):
        return [container for container in self.containers if container.name == function_name]

    def sent(self, method):
        return [request for name, request, _ in self.requests if name == method]

    def jobs(self):
        return [
            pickle.loads(item.input.args)[0][0] for each in self.sent("FunctionMap") for item in each.pipelined_inputs
        ]

    def declared(self):
        """The image of each function that any launch has declared."""
        functions = (self._functions[request.existing_function_id][1] for request in self.sent("FunctionCreate"))
        return {function.function_name: self._images[function.image_id] for function in functions}

    def images(self):
        """Every layer that has been built."""
        return list(self._images.values())

    def classes_on_the_wire(self):
        """The arguments and answers that name a class, and so might not load under another Python."""
        sent = [item.input.args for request in self.sent("FunctionMap") for item in request.pipelined_inputs]
        sent += [item.input.args for request in self.sent("FunctionPutInputs") for item in request.inputs]
        outputs = [request.outputs[0] for request in self.sent("FunctionPutOutputs")]
        results = [output.result for output in outputs if output.data_format == pb.DATA_FORMAT_PICKLE]
        sent += [result.data for result in results if result.status == pb.GenericResult.GENERIC_STATUS_SUCCESS]
        return [pickle.loads(pickled) for pickled in sent if pickled and _names_a_class(pickled)]

    def cut_the_laptop_off(self):
        """Its connections break, and new ones are refused."""

        def cut():
            self._endpoint.server._server.close()
            for transport in self._endpoint.transports:
                transport.abort()

        self._loop.call_soon_threadsafe(cut)

    def _deployed_functions(self):
        return {name: id_ for app in self._deployed.values() for name, id_ in self._apps[app]["functions"].items()}

    def schedules(self):
        functions = (self._functions[id_][1] for id_ in self._deployed_functions().values())
        return {f.function_name: f.schedule.cron.cron_string for f in functions if f.HasField("schedule")}

    def fire(self, name):
        """Call a deployed function as its schedule would, and wait for its output."""
        assert name in self.schedules()
        functions = self._deployed_functions()
        arguments = pb.FunctionInput(args=pickle.dumps(((), {})), data_format=pb.DATA_FORMAT_PICKLE)
        call = self._call(self._id("fc"), *self._functions[functions[name]], arguments)
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def idle(self):
        return all(call.done() for call in list(self._calls.values()))

    def logs(self):
        return "\n".join(f"--- {container.name}\n{container.log}" for container in self.containers)

    def close(self):
        for client in self.clients:
            client.kill()
            client.communicate()
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    # Plumbing

    async def _start(self):
        self._endpoint = Endpoint(self)
        self.url = await self._endpoint.start()
        blobs = web.Application(client_max_size=1 << 30)
        blobs.add_routes([web.put("/{id}", self._put_blob), web.get("/{id}", self._get_blob)])
        self._blob_server = web.AppRunner(blobs)
        await self._blob_server.setup()
        await web.TCPSite(self._blob_server, "127.0.0.1", 0).start()
        self._blob_url = f"http://127.0.0.1:{self._blob_server.addresses[0][1]}"

    async def _stop(self):
        while not self.idle() or any(container.running for container in self.containers):
            for app in self._apps.values():  # again and again, because a container may just be starting
                with contextlib.suppress(ProcessLookupError):
                    self._stop_app(app, signal.SIGKILL)
            await asyncio.sleep(0.1)
        await asyncio.gather(*self._calls.values())
        self._endpoint.server.close()
        for server in (self._blob_server, *self._web_servers):
            await server.cleanup()

    async def _put_blob(self, request):
        content = self._blobs[request.match_info["id"]] = await request.read()
        return web.Response(headers={"ETag": hashlib.md5(content).hexdigest()})

    async def _get_blob(self, request):
        return web.Response(body=self._blobs[request.match_info["id"]])

    def _id(self, kind):
        return f"{kind}-{next(self._numbers):022}"

    def _volume(self, volume_id):
        (folder := self.folder / "volumes" / volume_id).mkdir(parents=True, exist_ok=True)
        return folder

    def _write(self, files, under):
        for file in files:
            (path := under / file.filename.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._files[file.sha256_hex])

    def _stop_app(self, app, number):
        app["stopped"] = True
        for container in app["containers"]:
            if container.running:
                container.signal(number)

    def _acknowledge(self, request, container):
        return None

    AppHeartbeat = ContainerHello = ClientHello = _acknowledge

    # Apps, images, mounts and secrets

    def EnvironmentGetOrCreate(self, request, _):
        return {"environment_id": "en-1", "metadata": {"name": "main", "settings": {"image_builder_version": BUILDER}}}

    def AppCreate(self, request, _):
        detached = request.app_state == pb.APP_STATE_DETACHED
        app = {"detached": detached, "stopped": False, "left": asyncio.Event(), "containers": []}
        app["name"] = request.description
        self._apps[app_id := self._id("ap")] = app
        return {"app_id": app_id, "app_page_url": "http://127.0.0.1/app"}

    def AppPublish(self, request, _):
        self._apps[request.app_id]["functions"] = dict(request.function_ids)
        if request.app_state == pb.APP_STATE_DEPLOYED:
            if request.name in self._sites and request.name in self._deployed:  # its strategy is "recreate"
                self._stop_app(self._apps[self._deployed[request.name]], signal.SIGINT)
            self._deployed[request.name], self._apps[request.app_id]["tags"] = request.app_id, dict(request.tags)

    def AppSetTags(self, request, _):
        self._apps[request.app_id]["tags"] = dict(request.tags)

    def AppGetOrCreate(self, request, _):
        if request.app_name not in self._deployed:
            raise GRPCError(Status.NOT_FOUND, "no such app")
        return {"app_id": self._deployed[request.app_name]}

    def AppStop(self, request, _):
        self._loop.call_later(1, self._stop_app, self._apps[request.app_id], signal.SIGINT)
        del self._deployed[self._apps[request.app_id]["name"]]

    def WorkspaceNameLookup(self, request, _):
        return {"workspace_name": "test", "username": "test"}

    def WorkspaceBillingRates(self, request, _):
        return {"rates": self.rates}

    def WorkspaceBillingReport(self, request, _):
        if not self.billed_for_each_app:
            raise GRPCError(Status.PERMISSION_DENIED, "Billing reports are not part of this plan")
        tags = [{k: v for k, v in app.get("tags", {}).items() if k in request.tag_names} for app in self._apps.values()]
        return [{"cost": self.billed_for_each_app, "tags": each} for each in tags if request.resolution == "h"]

    def AppGetByDeploymentName(self, request, _):
        """Each deployment is a new app here."""

    def AppClientDisconnect(self, request, _):
        (app := self._apps[request.app_id])["left"].set()
        if not app["detached"]:
            self._stop_app(app, signal.SIGINT)

    async def AppGetLogs(self, request, _):
        await self._apps[request.app_id]["left"].wait()
        return {"app_done": True}

    def ImageGetOrCreate(self, request, _):
        inherited = [line for base in request.image.base_images for line in self._images[base.image_id].commands]
        self._images[image_id := self._id("im")] = Image([*inherited, *request.image.dockerfile_commands])
        return {"image_id": image_id, "result": {"status": 1}, "metadata": {"image_builder_version": BUILDER}}

    def BlobGet(self, request, _):
        return {"download_url": f"{self._blob_url}/{request.blob_id}"}

    def BlobCreate(self, request, _):
        return {"blob_ids": [blob := self._id("bl")], "upload_urls": {"items": [f"{self._blob_url}/{blob}"]}}

    def MountBatchedCheckExistence(self, request, _):
        return {"missing_sha256_hex_hashes": sorted(set(request.sha256_hex_hashes) - self._files.keys())}

    def MountPutFile(self, request, _):
        if kind := request.WhichOneof("data_oneof"):
            self._files[request.sha256_hex] = request.data if kind == "data" else self._blobs[request.data_blob_id]
        return {"exists": request.sha256_hex in self._files}

    def MountGetOrCreate(self, request, _):
        self._mounts[mount_id := self._id("mo")] = request.files
        return {"mount_id": mount_id, "handle_metadata": {"content_checksum_sha256_hex": "0" * 64}}

    def SecretGetOrCreate(self, request, _):
        values = self.secrets.get(request.deployment_name) if request.deployment_name else dict(request.env_dict)
        if values is None or set(request.required_keys) - values.keys():
            raise GRPCError(Status.NOT_FOUND, "no such secret")
        self._secrets[secret_id := self._id("st")] = values
        return {"secret_id": secret_id}

    # Dicts and volumes

    def DictGetOrCreate(self, request, _):
        return {"dict_id": "di-1"}

    def DictUpdate(self, request, _):
        (entry,) = request.updates
        if created := not (request.if_not_exists and entry.key in self._dict):
            self._dict[entry.key] = entry.value
        return {"created": created}

    def DictGet(self, request, _):
        return {"found": request.key in self._dict, "value": self._dict.get(request.key)}

    def DictPop(self, request, _):
        return {"found": request.key in self._dict, "value": self._dict.pop(request.key, None)}

    def VolumeGetOrCreate(self, request, _):
        name = request.deployment_name
        return {"volume_id": f"vo-{name}", "metadata": {"name": name, "version": 1}}

    def VolumePutFiles(self, request, _):
        self._write(request.files, self._volume(request.volume_id))

    def VolumeListFiles(self, request, _):
        root = self._volume(request.volume_id)
        if not (path := root / request.path.lstrip("/")).exists():
            raise GRPCError(Status.NOT_FOUND, "No such file or directory")
        found = [path] if path.is_file() else path.rglob("*") if request.recursive else path.iterdir()
        kinds = {p: {"type": 1, "size": p.stat().st_size} if p.is_file() else {"type": 2} for p in found}
        return {"entries": [{"path": str(p.relative_to(root)), **kind} for p, kind in kinds.items()]}

    def VolumeGetFile2(self, request, _):
        if not (path := self._volume(request.volume_id) / request.path.lstrip("/")).is_file():
            raise GRPCError(Status.NOT_FOUND, "No such file or directory")
        content, urls = path.read_bytes(), []
        for start in range(0, len(content), BLOCK_BYTES):
            self._blobs[blob := self._id("bl")] = content[start : start + BLOCK_BYTES]
            urls.append(f"{self._blob_url}/{blob}")
        return {"get_urls": urls, "size": len(content), "len": len(content)}

    def VolumeRemoveFile(self, request, _):
        if not (path := self._volume(request.volume_id) / request.path.lstrip("/")).exists():
            raise GRPCError(Status.NOT_FOUND, "No such file or directory")
        (shutil.rmtree if path.is_dir() else os.unlink)(path)

    def VolumeCommit(self, request, container):
        container.views[request.volume_id].commit()
        return {"skip_reload": False}  # the stricter of the server's two answers

    def VolumeReload(self, request, container):
        if container.has_open_files(view := container.views[request.volume_id]):
            raise GRPCError(Status.FAILED_PRECONDITION, "there are open files preventing the operation")
        view.reload()
