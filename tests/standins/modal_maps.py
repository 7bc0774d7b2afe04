"""The stand-in's part for `Function.map`. Each input gets a container, and only so many run at once."""

import asyncio

from modal_proto import api_pb2 as pb


class Maps:
    def _begin_map(self, request):
        app_id, function = self._functions[request.function_id]
        room = asyncio.Semaphore(function.autoscaler_settings.max_containers or 100)
        self._maps[call_id := self._id("fc")] = {"function": (app_id, function), "room": room, "outputs": []}
        return {"function_call_id": call_id}

    def FunctionPutInputs(self, request, _):
        mapped, accepted = self._maps[request.function_call_id], []

        async def call(index, input_id, arguments):
            async with mapped["room"]:
                output = await self._call(request.function_call_id, *mapped["function"], arguments)
            mapped["outputs"].append(output | {"idx": index, "input_id": input_id})

        for item in request.inputs:
            self._calls[input_id] = asyncio.create_task(call(item.idx, input_id := self._id("in"), item.input))
            accepted.append(pb.FunctionPutInputsResponseItem(idx=item.idx, input_id=input_id, input_jwt=input_id))
        return {"inputs": accepted}

    async def _outputs_of_map(self, request):
        outputs, seen = self._maps[request.function_call_id]["outputs"], int(request.last_entry_id.split("-")[0])
        if request.clear_on_success:
            return {}
        for _ in range(int(10 * request.timeout)):
            if len(outputs) > seen:
                break
            await asyncio.sleep(0.1)
        return {"outputs": outputs[seen:], "last_entry_id": f"{len(outputs)}-0"}
