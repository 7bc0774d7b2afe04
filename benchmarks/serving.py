"""Concurrent `openai` clients against a real `serve` process: errors, crossed answers, memory and speed.

Each prompt is first answered alone. Every later answer to it, whole or streamed, has to be that one.
"""

import argparse
import asyncio
import itertools
import os
import random
import secrets
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openai
import psutil

from staticfire.config.console import say, table
from staticfire.data.chat.template import in_common
from staticfire.serving.flags import KEY_VARIABLE
from staticfire.train.config import DEFAULT_BASE

_TASKS = ("Describe {}.", "What is {} made of?", "Name a use of {}.", "Write a line of a poem about {}.")
_THINGS = ("a rocket", "the moon", "a violin", "bread", "a glacier", "a bicycle", "honey", "a lighthouse")
_PROMPTS = [task.format(thing) for thing, task in itertools.product(_THINGS, _TASKS)]
_MOST_GROWTH = 0.02
"""Of the resident memory, from the second quarter of the time to the last."""


@dataclass
class Tally:
    tokens: int = 0
    seconds: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    wrong: list[tuple[int, str]] = field(default_factory=list)


async def _ask(client: openai.AsyncOpenAI, number: int, arguments: argparse.Namespace, stream: bool) -> tuple[str, int]:
    asked: dict[str, Any] = {"model": "m", "messages": [{"role": "user", "content": _PROMPTS[number]}]}
    asked |= {"temperature": int(arguments.sampled), "seed": number}
    asked |= {"max_completion_tokens": arguments.new_tokens}
    if not stream:
        answer = await client.chat.completions.create(**asked)
        return answer.choices[0].message.content, answer.usage.completion_tokens
    events = await client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    chunks: list[Any] = [chunk async for chunk in events]
    return "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]), chunks[-1].usage.completion_tokens


async def _measure(url: str, key: str, server: psutil.Process, arguments: argparse.Namespace) -> bool:
    async def keep_asking(client: openai.AsyncOpenAI, generator: random.Random) -> None:
        while (began := time.monotonic()) < started + arguments.seconds:
            number = generator.randrange(len(own))
            stream = generator.random() < 0.5
            try:
                text, tokens = await _ask(client, number, arguments, stream)
            except openai.OpenAIError as error:
                tally.errors.append(repr(error))
                continue
            tally.tokens += tokens
            tally.seconds.append(time.monotonic() - began)
            if text != own[number]:
                tally.wrong.append((number, text))

    clients = [openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) for _ in range(arguments.clients)]
    await _ask(clients[0], 0, arguments, False)
    started = time.monotonic()
    alone = [await _ask(clients[0], number, arguments, False) for number in range(len(_PROMPTS))]
    own, speed_alone = [text for text, _ in alone], sum(tokens for _, tokens in alone) / (time.monotonic() - started)
    tally, memory, started = Tally(), list[float](), time.monotonic()
    asking = asyncio.gather(*(keep_asking(client, random.Random(seed)) for seed, client in enumerate(clients)))
    while not (await asyncio.wait([asking], timeout=0.25))[0]:
        memory.append(server.memory_info().rss / 2**20)
    await asking
    speed = tally.tokens / (time.monotonic() - started)
    await asyncio.gather(*(client.close() for client in clients))

    quarters = [max(memory[at * len(memory) // 4 : (at + 1) * len(memory) // 4]) for at in range(4)]
    rows = [
        ["Answers", f"{len(tally.seconds):,}"],
        ["Errors", f"{len(tally.errors):,}"],
        ["Answers that are not their prompt's own", f"{len(tally.wrong):,}"],
        ["Different answers to the prompts", f"{len(set(own))} of {len(own)}"],
        ["Peak MiB in each quarter", ", ".join(f"{each:,.1f}" for each in quarters)],
        ["Tokens/s, one client", f"{speed_alone:,.1f}"],
        ["Tokens/s, all clients", f"{speed:,.1f} ({speed / speed_alone:.1f}x)"],
        ["Median seconds for an answer", f"{statistics.median(tally.seconds or [0]):.2f}"],
    ]
    print(*table([f"{arguments.clients} clients for {arguments.seconds:g} s", ""], rows), *tally.errors[:5], sep="\n")
    for number, text in tally.wrong[:5]:  # a near tie shares a beginning, and a crossed answer does not
        print(f"{_PROMPTS[number]!r} got {text!r}: {in_common(text, own[number])} characters of its own.")
    flat = quarters[3] <= (1 + _MOST_GROWTH) * quarters[1]
    return flat and len(set(own)) == len(own) and not (tally.errors or tally.wrong)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to serve, such as --slots.")
    parser.add_argument("--model", default=DEFAULT_BASE, help="A run, a folder or a Hub name.")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--sampled", action="store_true", help="For a model whose greedy answers are all alike.")
    (arguments, others) = parser.parse_known_args()
    key = secrets.token_hex()
    runner = [sys.executable, str(Path(__file__).parents[1] / "local_runner.py")]
    command = [*runner, "serve", "--model", arguments.model, "--name", "m", "--port", "0", *others]
    with subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: key}, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                say(line.rstrip())
                if line.startswith("Serving m at "):
                    threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
                    url = line.split()[3].rstrip(",")
                    passed = asyncio.run(_measure(url, key, psutil.Process(server.pid), arguments))
                    break
            else:
                return server.wait()
        finally:
            server.terminate()
            server.wait()
    print("It passed." if (passed := passed and not server.returncode) else "It FAILED.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
