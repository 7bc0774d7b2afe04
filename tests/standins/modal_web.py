"""The stand-in's part for web functions. A request on loopback becomes an input of Modal's own ASGI runtime.

An endpoint has one container at most. A request starts it, and it is sent away after its idle time.
"""

import asyncio
import contextlib
import pickle
import time
from dataclasses import dataclass, field

from aiohttp import web
from modal._serialization import deserialize_data_format, serialize_data_format
from modal_proto import api_pb2 as pb


@dataclass
class Site:
    """An app's URL, which outlives its deployments."""

    url: str = ""
    inputs: list = field(default_factory=list)
    taken: dict = field(default_factory=dict)
    """The container of each request that is being answered."""
    retired: list = field(default_factory=list)
    last_answer: float = 0
    scaler: asyncio.Task | None = None


class WebFunctions:
    async def _web_url(self, app_id):
        if (name := self._apps[app_id]["name"]) not in self._sites:
            self._sites[name] = site = Site()
            app = web.Application(client_max_size=1 << 30)
            app.router.add_route("*", "/{path:.*}", lambda request: self._web_request(name, request))
            self._web_servers.append(runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1))
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            site.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return self._sites[name].url

    def _web_function(self, name):
        (function_id,) = self._apps[self._deployed[name]]["functions"].values()
        return self._functions[function_id]

    async def _web_request(self, name, request):
        if name not in self._deployed:
            return web.Response(status=404, text="modal-http: the app is stopped")
        has_token = "Modal-Key" in request.headers or request.headers.get("Authorization", "").startswith("Bearer wk-")
        if self._web_function(name)[1].webhook_config.requires_proxy_auth and not has_token:
            return web.Response(status=401, text="modal-http: missing credentials for proxy authorization")
        site, call_id, to_app, from_app = self._sites[name], self._id("fc"), asyncio.Queue(), asyncio.Queue()
        self._streams[call_id] = to_app, from_app
        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": request.method,
            "path": request.path,
            "scheme": "https",
        }
        scope |= {"query_string": b"", "headers": [(key.lower(), value) for key, value in request.raw_headers]}
        to_app.put_nowait({"type": "http.request", "body": await request.read(), "more_body": False})
        arguments = pb.FunctionInput(args=pickle.dumps(((scope,), {})), data_format=pb.DATA_FORMAT_PICKLE)
        site.inputs.append({"input_id": f"in-{call_id}", "function_call_id": call_id, "input": arguments})
        if not site.scaler or site.scaler.done():
            site.scaler = self._calls[call_id] = asyncio.create_task(self._scale(name))
        try:
            if not (start := await from_app.get()):
                return web.Response(status=500, text="modal-http: the container has gone")
            headers = [(key.decode(), value.decode()) for key, value in start["headers"]]
            await (response := web.StreamResponse(status=start["status"], headers=headers)).prepare(request)
            while part := await from_app.get():
                await response.write(part["body"])
                if not part.get("more_body"):
                    break
            return response
        finally:
            to_app.put_nowait({"type": "http.disconnect"})

    async def _scale(self, name):
        """A container that dies before it has taken the inputs is followed by another, without end."""
        site = self._sites[name]
        while site.inputs and name in self._deployed and not self._apps[self._deployed[name]]["stopped"]:
            site.last_answer = None
            await self._run_container(None, *self._web_function(name), None, 0, site)
            for call_id in list(site.taken):
                self._end_web_input(site, call_id)
        while site.inputs:
            self._streams[site.inputs.pop()["function_call_id"]][1].put_nowait(None)

    async def _web_inputs(self, container):
        site, idle_seconds = container.site, container.function.autoscaler_settings.scaledown_window
        site.last_answer = site.last_answer or time.monotonic()
        for _ in range(50):
            if container in site.retired:
                if not site.taken:
                    return {"inputs": [{"kill_switch": True}]}
            elif site.inputs:
                site.taken[site.inputs[0]["function_call_id"]] = container
                return {"inputs": [site.inputs.pop(0)]}
            if not site.taken and time.monotonic() - site.last_answer > idle_seconds:
                return {"inputs": [{"kill_switch": True}]}
            await asyncio.sleep(0.02)
        return {}

    def ContainerStop(self, request, container):
        assert request.graceful
        container.site.retired.append(container)

    def _end_web_input(self, site, call_id):
        with contextlib.suppress(KeyError):
            del site.taken[call_id]
        site.last_answer = time.monotonic()
        self._streams[call_id][1].put_nowait(None)

    async def FunctionCallGetDataIn(self, request, _):
        index = request.last_index
        while True:
            message, index = await self._streams[request.function_call_id][0].get(), index + 1
            data = serialize_data_format(message, pb.DATA_FORMAT_ASGI)
            yield {"data_format": pb.DATA_FORMAT_ASGI, "data": data, "index": index}

    def FunctionCallPutDataOut(self, request, _):
        for chunk in request.data_chunks:
            self._streams[request.function_call_id][1].put_nowait(
                deserialize_data_format(chunk.data, chunk.data_format, None)
            )
