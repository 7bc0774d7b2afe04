"""The stand-in's part for functions: declaring and calling them, and the containers that take their inputs."""

import asyncio
import inspect
import pickle
import signal
import time

import grpclib.server
from grpclib import GRPCError, Status
from modal_proto import api_grpc
from modal_proto import api_pb2 as pb

from tests.standins.modal_containers import Container, VolumeView, build_image, mounted_files

APP = "staticfire"


def _on_the_cpu(arguments):
    return _changed(arguments, lambda job: job | {"flags": {"device": "cpu"} | job["flags"]})


def _changed(arguments, change):
    (job, *others), keywords = pickle.loads(arguments.args)
    job = change(job) if isinstance(job, dict) else job
    return pb.FunctionInput(args=pickle.dumps(((job, *others), keywords)), data_format=arguments.data_format)


class Endpoint:
    """A port for one client, so that a request's container is known."""

    def __init__(self, service, container=None):
        self.service, self.container, self.transports = service, container, set()

    def __mapping__(self):
        abstract = api_grpc.ModalClientBase
        routes = type("Routes", (abstract,), dict.fromkeys(abstract.__abstractmethods__))().__mapping__()
        return {path: route._replace(func=self._serve(path.split("/")[-1], route)) for path, route in routes.items()}

    def _serve(self, method, route):
        async def serve(stream):
            self.transports.add(stream.peer._transport)
            request = await stream.recv_message()
            if not hasattr(self.service, method):
                raise GRPCError(Status.UNIMPLEMENTED, f"the stand-in has no {method}")
            self.service.requests.append((method, request, self.container))
            reply = getattr(self.service, method)(request, self.container)
            reply = await reply if asyncio.iscoroutine(reply) else reply
            if inspect.isasyncgen(reply):
                async for message in reply:
                    await stream.send_message(route.reply_type(**message))
            for message in reply if isinstance(reply, list) else [reply]:
                await stream.send_message(route.reply_type(**message or {}))

        return serve

    async def start(self):
        self.server = grpclib.server.Server([self])
        await self.server.start("127.0.0.1", 0)
        return f"http://127.0.0.1:{self.server._server.sockets[0].getsockname()[1]}"


class Functions:
    def _require_payment(self, resources):
        if (gpu := resources.gpu_config.gpu_type) in self.unpaid_gpus:
            raise GRPCError(Status.INVALID_ARGUMENT, f"Please add a payment method to use {gpu} GPU functions.")

    def _handle(self, name):
        formats = {
            "supported_input_formats": [pb.DATA_FORMAT_PICKLE],
            "supported_output_formats": [pb.DATA_FORMAT_PICKLE],
        }
        return {"function_name": name, "function_type": pb.Function.FUNCTION_TYPE_FUNCTION, **formats}

    def FunctionPrecreate(self, request, _):
        return {"function_id": self._id("fu"), "handle_metadata": self._handle(request.function_name)}

    async def FunctionCreate(self, request, _):
        function = (
            request.function if request.HasField("function") else request.function_data.ranked_functions[0].function
        )
        assert function.timeout_secs <= 24 * 3600
        self._require_payment(function.resources)
        self._functions[request.existing_function_id] = request.app_id, function
        web_url = await self._web_url(request.app_id) if function.webhook_config.type else ""
        return {
            "function_id": request.existing_function_id,
            "handle_metadata": self._handle(function.function_name) | {"web_url": web_url},
            "function": function,
            "function_data": {"ranked_functions": [{"function": function}]},
        }

    def FunctionGet(self, request, _):
        if APP not in self._deployed:
            raise GRPCError(Status.NOT_FOUND, "no such app")
        function_id = self._apps[self._deployed[APP]]["functions"][request.object_tag]
        declared = {"ranked_functions": [{"function": self._functions[function_id][1]}]}
        return {"function_id": function_id, "handle_metadata": self._handle(request.object_tag), "function": declared}

    def FunctionCallCancel(self, request, _):
        self._cancelled.add(request.function_call_id)
        for container in self.containers:
            if container.call_id == request.function_call_id and container.running:
                container.signal(signal.SIGKILL if request.terminate_containers else signal.SIGUSR1)

    def FunctionBindParams(self, request, _):
        app_id, declared = self._functions[request.function_id]
        function, options = pb.Function.FromString(declared.SerializeToString()), request.function_options
        if options.replace_secret_ids:
            function.secret_ids[:] = options.secret_ids
        function.timeout_secs = options.timeout_secs or function.timeout_secs
        function.autoscaler_settings.max_containers = options.concurrency_limit
        if options.HasField("resources"):
            self._require_payment(options.resources)
            function.resources.CopyFrom(options.resources)  # whole, even if empty, so `rdma` is lost
        self._functions[function_id := self._id("fu")] = app_id, function
        return {"bound_function_id": function_id, "handle_metadata": self._handle(function.function_name)}

    def FunctionMap(self, request, _):
        if request.function_call_type == pb.FUNCTION_CALL_TYPE_MAP:
            return self._begin_map(request)
        call_id, (item,) = self._id("fc"), request.pipelined_inputs
        self._calls[call_id] = asyncio.create_task(
            self._call(call_id, *self._functions[request.function_id], item.input)
        )
        return {"function_call_id": call_id, "pipelined_inputs": [{"input_id": f"in-{call_id}"}]}

    async def FunctionGetOutputs(self, request, _):
        if request.function_call_id in self._maps:
            return await self._outputs_of_map(request)
        done, _ = await asyncio.wait([self._calls[request.function_call_id]], timeout=request.timeout)
        return {"outputs": [call.result() for call in done], "num_unfinished_inputs": 1 - len(done)}

    def FunctionGetInputs(self, request, container):
        if container.site:
            return self._web_inputs(container)
        item, container.input = container.input, {"kill_switch": True}
        if self.paid_seconds and "input" in item:
            until = {"paid_until": self._paid_until.setdefault(container.call_id, time.time() + self.paid_seconds)}
            item["input"] = _changed(item["input"], lambda job: job | until if job.get("paid_until") else job)
        return {"inputs": [item]}

    def FunctionPutOutputs(self, request, container):
        if container.site:
            self._end_web_input(container.site, request.outputs[0].input_id.removeprefix("in-"))
        container.output = {"result": request.outputs[0].result, "data_format": request.outputs[0].data_format}

    def TaskResult(self, request, container):
        container.output = {"result": request.result, "data_format": pb.DATA_FORMAT_PICKLE}

    def TaskClusterHello(self, request, container):
        addresses = ["127.0.0.1"] * container.function._experimental_group_size
        return {"cluster_id": "cu-1", "cluster_rank": container.rank, "container_ipv4_ips": addresses}

    async def ContainerHeartbeat(self, request, _):
        await asyncio.sleep(1)

    async def _call(self, call_id, app_id, function, arguments):
        """A preemption repeats the input for nothing. A failure repeats it while retries last."""
        failures, output = 0, {"result": pb.GenericResult(status=pb.GenericResult.GENERIC_STATUS_TERMINATED)}
        if self.only_conductors and function.function_name != "conduct":
            return output
        while failures <= function.retry_policy.retries and not self._apps[app_id]["stopped"]:
            ranks = range(function._experimental_group_size or 1)
            container, *_ = await asyncio.gather(
                *(self._run_container(call_id, app_id, function, arguments, r) for r in ranks)
            )
            if call_id in self._cancelled:
                return {"result": pb.GenericResult(status=pb.GenericResult.GENERIC_STATUS_TERMINATED)}
            if container.preempted and not container.output:
                continue
            crash = pb.GenericResult(status=2, exception=f"exit status {container.process.returncode}")
            output = container.output or {"result": crash}
            if output["result"].status != pb.GenericResult.GENERIC_STATUS_FAILURE:
                break
            failures += 1
        return output

    async def _run_container(self, call_id, app_id, function, arguments, rank, site=None):
        root = self.folder / (task_id := self._id("ta"))
        files = (file for mount_id in function.mount_ids for file in self._mounts[mount_id])
        sources = mounted_files(frozenset((file.filename, self._files[file.sha256_hex]) for file in files))
        image = build_image(frozenset(self._images[function.image_id].requirements))
        views = {
            mount.volume_id: VolumeView(self._volume(mount.volume_id), root / mount.volume_id, mount.mount_path)
            for mount in function.volume_mounts
        }
        container = Container(root, function, views, rank)
        container.call_id, container.site = call_id, site
        works = arguments and function.function_name not in ("conduct", "tick_campaign", "check_on_gpu")
        container.job = works and pickle.loads(arguments.args)[0][0]
        if function.resources.gpu_config.count and self.cuda_failures:
            self.cuda_failures -= 1
        elif function.resources.gpu_config.count and arguments:
            arguments = _on_the_cpu(arguments)
        container.input = {"input_id": f"in-{task_id}", "function_call_id": call_id, "input": arguments}

        names = self._apps[app_id]["functions"]
        objects = [{"object_id": id_, "function_handle_metadata": self._handle(name)} for name, id_ in names.items()]
        objects += [{"object_id": dependency.object_id} for dependency in function.object_dependencies]
        layout = {"objects": objects, "function_ids": names}
        launch = pb.ContainerArguments(
            task_id=task_id, function_id=task_id, app_id=app_id, function_def=function, app_layout=layout
        )
        (root / "arguments").write_bytes(launch.SerializeToString())
        endpoint = Endpoint(self, container)
        environment = self._images[function.image_id].environment
        environment |= {name: value for secret in function.secret_ids for name, value in self._secrets[secret].items()}
        environment |= {
            "MODAL_SERVER_URL": await endpoint.start(),
            "MODAL_IS_REMOTE": "1",
            "MODAL_CLOUD_PROVIDER": "CLOUD_PROVIDER_UNSPECIFIED",
            "MODAL_TASK_ID": task_id,
            "MODAL_CONTAINER_ARGUMENTS_PATH": str(root / "arguments"),
        }
        (root / "log").touch()
        self.containers.append(container)
        self._apps[app_id]["containers"].append(container)
        await container.run(image, sources, environment, self._images[function.image_id].commands_under_the_mount_root)
        endpoint.server.close()
        return container
