"""An endpoint on Modal: its accounts and its container in this process, and its life through the stand-in."""

# ruff: noqa: F811 - `cloud` is a fixture
import shutil
import signal
from pathlib import PurePosixPath
from types import SimpleNamespace

import httpx
import openai
import pytest
from fastapi.testclient import TestClient

from staticfire.cloud.calls import Job
from staticfire.cloud.stage import find_stage
from staticfire.config.errors import InputError
from staticfire.config.flags import build_config
from staticfire.costs.ledger import USES_FILE, Charge, Ledger
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Prices
from staticfire.runs import files
from staticfire.serving import container as meter
from staticfire.serving.container import ENDING_SECONDS, Container, EndpointMeter
from staticfire.serving.endpoints import Endpoint
from staticfire.serving.flags import KEY_VARIABLE
from staticfire.train.rented_gpu import CudaStartError
from tests.bases import stage
from tests.cloud.test_modal import billed, cloud, launch, result_of  # noqa: F401
from tests.cloud.test_modal_money import command
from tests.running import arguments, train, wait_for
from tests.standins.modal_volumes import Shared

RATE, KEY = Prices().usd_per_second("L4"), "wk-open." + "ws-sesame"  # so that this file's source does not have it


class Files(dict):
    """A volume through the client's API."""

    read_bytes = dict.get
    upload = dict.update
    download = files.Files.download

    def fetch(self, path, target):
        return path in self and target.write_bytes(self[path])


def endpoint_with(seconds, **more):
    return Endpoint(
        **{"name": "m", "model": "r", "ledger": "r", "launch": "l", "gpu": "L4"} | more, max_usd=seconds * RATE
    )


@pytest.mark.parametrize(("seconds", "life"), [(170, 3), (170, 333), (400, 50), (700, 3), (700, 333)])
@pytest.mark.parametrize("killed", [False, True])
def test_containers_are_paid_for_in_advance_and_the_last_one_stays_within_the_cap(seconds, life, killed):
    endpoint, runs, clock, used = endpoint_with(seconds), Files(), SimpleNamespace(now=0), 0
    other = Charge(id="a", launch="l", purpose="serve m2: container", started=0, seconds=1e6, usd_per_second=1)
    endpoint.write_ledger(Ledger(charges=[other]), runs)

    def arm(seconds):
        clock.killed_at = clock.now + seconds

    while True:
        clock.now = 0
        this = EndpointMeter(endpoint, RATE, runs, Shared(), arm, lambda: clock.now)
        this.renew()
        while clock.now < life and this.seconds_left > 0:
            clock.now += 1
            assert clock.now < clock.killed_at
            if clock.now % meter.RENEWAL_SECONDS == 0 and this.seconds_left > 0:
                this.renew()
        assert (used + STARTUP_SECONDS + clock.killed_at) * RATE <= endpoint.usd(runs) + 1e-9, "it is paid for"
        used += STARTUP_SECONDS + clock.now
        if not killed:
            this.end()
            assert endpoint.usd(runs) == pytest.approx(used * RATE)
        if this.seconds_left <= 0:
            break
    assert 0 <= round(seconds - endpoint.usd(runs) / RATE, 6) <= STARTUP_SECONDS + 2 * ENDING_SECONDS
    assert other in endpoint.read_ledger(runs).charges


@pytest.fixture
def container(bases, workspace, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    stopped, watchdog = [], SimpleNamespace(arm=lambda seconds: None, close=lambda: None)
    backend = SimpleNamespace(runs=Files(), shared=Shared(), stop_app=stopped.append, workspace=lambda _: workspace)

    def start(endpoint, **flags):
        flags = {"model": str(bases()), "device": "cpu", "proxy_auth": endpoint.proxy_auth} | flags
        job = Job(stage="serve", launch="l", flags=flags, state=endpoint.as_json())
        return TestClient(Container(job, backend, watchdog).app(), headers={"Authorization": f"Bearer {KEY}"})

    start.backend, start.stopped = backend, stopped
    return start


def test_a_container_at_the_cap_stops_answering_and_stops_its_app_unless_that_was_deployed_anew(container):
    endpoint, runs = endpoint_with(2 * STARTUP_SECONDS + 2 * ENDING_SECONDS + 0.5), container.backend.runs
    with container(endpoint) as client:
        wait_for(lambda: container.stopped)
        refused = client.post("/v1/completions", json={"prompt": "a"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (402, "insufficient_quota")
    assert (container.stopped, "reached --max-usd" in endpoint.stored(runs).ended) == (["staticfire-serve-m"], True)

    endpoint.but(launch="newer").write(runs)
    with container(endpoint) as client:
        assert client.get("/v1/models").status_code == 402
        assert client.get("/v1/models", headers={"Authorization": "Bearer no"}).status_code == 401
    assert (len(container.stopped), endpoint.stored(runs).ended) == (1, None)


def test_containers_that_cannot_start_are_paid_for_and_end_the_endpoint(container, monkeypatch):
    endpoint, runs = endpoint_with(5000), container.backend.runs
    with container(endpoint, model=None, run="gone") as client:
        assert "no run 'gone'" in client.get("/v1/models").json()["error"]["message"]
    container.backend.shared.clear()
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for _ in range(3):
        with pytest.raises(CudaStartError):
            container(endpoint, device="auto")
    assert len(container.stopped) == 1
    with container(endpoint, device="auto") as client:
        assert client.get("/v1/models").status_code == 503
    assert (len(container.stopped), "3 containers in a row" in endpoint.stored(runs).ended) == (2, True)
    assert 5 * STARTUP_SECONDS < endpoint.usd(runs) / RATE < 6 * STARTUP_SECONDS


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"proxy_auth": False}, "needs a key"),
        ({"port": 80, "api_key": KEY}, "Drop --port"),
        ({"api_key": KEY, "key_secret": "a"}, "not both"),
        ({"api_key": KEY, "max_usd": 0.03}, "does not cover starting L4"),
        ({"api_key": KEY, "name": "m", "max_usd": 1}, "has cost 0.99 USD so far"),
    ],
)
def test_the_laptop_refuses_before_any_container(flags, cause, monkeypatch):
    monkeypatch.setattr("staticfire.cloud.launch.require_model", lambda *_: None)
    serve, backend = find_stage("serve"), SimpleNamespace(runs=Files(), data=None, home=PurePosixPath())
    earlier = Charge(id="a", launch="l", purpose="serve m: container", started=0, seconds=99, usd_per_second=0.01)
    endpoint_with(1).write_ledger(Ledger(charges=[earlier]), backend.runs)
    with pytest.raises(InputError, match=cause):
        serve.start(build_config(serve.config, {"run": "r"} | flags), Job(stage="serve", launch="l"), backend)


def test_clients_that_may_have_no_proxy_token_are_not_locked_out_unasked(monkeypatch):
    monkeypatch.setattr("staticfire.cloud.launch.require_model", lambda *_: None)
    serve, backend = find_stage("serve"), SimpleNamespace(runs=Files(), data=None, home=PurePosixPath())
    endpoint_with(1, name="r").write(backend.runs)
    with pytest.raises(InputError, match="may have no proxy token"):
        serve.start(build_config(serve.config, {"run": "r"}), Job(stage="serve", launch="l"), backend)


def test_each_name_has_an_app_of_its_own():
    apps = {endpoint_with(1, name=name).app for name in ("a-b", "a_b", "A-b", "me/a" * 40, "me/b" + "me/a" * 39, "é")}
    assert (len(apps), max(map(len, apps)) < 64, all(map(str.isascii, apps))) == (6, True, True)


@pytest.mark.slow
def test_an_endpoint_needs_its_key_scales_to_zero_is_listed_and_stops_at_its_cap(cloud, text_file, workspace):
    def deploy(**more):
        words = arguments(run="r", device="cpu", **more)
        url = result_of(cloud, launch(cloud, "serve", *words, env={KEY_VARIABLE: KEY}))["url"]
        return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)

    def ask(**options):
        return client.chat.completions.create(model="r", messages=[{"role": "user", "content": "the"}], **options)

    def ledger():
        return Ledger.read(cloud.volume("runs") / "r", USES_FILE)

    train(text_file, run="r", steps=2)
    expected = stage("generate", run="r", prompt="the", chat=True, temperature=0, max_new_tokens=5).result["text"]
    shutil.move(workspace.runs / "r", cloud.volume("runs") / "r")
    client = deploy(idle_seconds=2, max_usd=1)
    assert httpx.get(f"{client.base_url}models", headers={"Authorization": "Bearer no"}).status_code == 401
    assert not cloud.started("serve_on_gpu"), "only a request with the key starts a GPU"
    assert "".join(c.choices[0].delta.content for c in ask(temperature=0, max_tokens=5, stream=True)) == expected
    assert httpx.get(f"{client.base_url}models").status_code == 401
    wait_for(cloud.idle)
    first = cloud.started("serve_on_gpu")[0]
    assert (first.process.returncode, first.function.resources.gpu_config.gpu_type) == (0, "L4")
    assert first.function.autoscaler_settings.max_containers == 1
    assert STARTUP_SECONDS + 2 < ledger().charges[1].seconds < STARTUP_SECONDS + first.seconds, "with the idle time"

    listing = command(cloud, "runs")
    assert [(each["status"], each["url"] + "/") for each in listing["endpoints"]] == [("serving", client.base_url)]
    assert listing["endpoints"][0]["usd"] == listing["runs"][0]["usd"] == pytest.approx(ledger().usd(), abs=1e-6)
    assert "stop serve:r" in command(cloud, "rm", "r", "--yes")["error"]
    assert command(cloud, "stop", "serve:r")["was_running"]
    assert httpx.get(f"{client.base_url}models").status_code == 404

    # The cap counts the earlier deployment. After one container that is killed, the next finds the money gone.
    cloud.secrets["mine"] = {KEY_VARIABLE: "another"}
    cap = ledger().usd() + RATE * (2 * STARTUP_SECONDS + ENDING_SECONDS + 75)
    client = deploy(max_usd=cap, key_secret="mine")
    assert "proxy authorization" in httpx.get(f"{client.base_url}models").text
    client = client.with_options(api_key="another", default_headers={"Modal-Key": "a", "Modal-Secret": "b"})
    assert ask(temperature=0, max_tokens=5).choices[0].message.content == expected
    cloud.started("serve_on_gpu")[-1].signal(signal.SIGKILL)
    wait_for(cloud.idle)
    with pytest.raises(openai.APIStatusError):
        ask()
    wait_for(cloud.idle)
    assert httpx.get(f"{client.base_url}models").status_code == 404
    assert sum(billed([each]) * each.seconds for each in cloud.containers) < ledger().usd() <= cap
    (endpoint,) = command(cloud, "runs")["endpoints"]
    assert (endpoint["status"], "reached --max-usd" in endpoint["ended"]) == ("stopped", True)

    assert not [name for name, request, _ in cloud.requests if KEY in str(request)]
    stored = b"".join(path.read_bytes() for path in cloud.folder.glob("volumes/**/*") if path.is_file())
    assert KEY not in cloud.logs() + stored.decode(errors="replace") + (cloud.folder / "result.json").read_text()


@pytest.mark.slow
def test_an_endpoint_follows_its_promoted_name_and_no_request_fails(cloud, text_file, workspace):
    texts = []
    for seed, run in enumerate("ab"):
        train(text_file, run=run, steps=2, seed=seed)
        texts.append(stage("generate", run=run, prompt="the", temperature=0, max_new_tokens=5).result["completion"])
        shutil.move(workspace.runs / run, cloud.volume("runs") / run)
    command(cloud, "promote", "a", "--as", "prod")
    url = result_of(cloud, launch(cloud, "serve", *arguments(run="prod", device="cpu")))["url"]
    client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)

    def answer():
        return client.completions.create(model="prod", prompt="the", temperature=0, max_tokens=5).choices[0].text

    assert answer() == texts[0] != texts[1]
    command(cloud, "promote", "b", "--as", "prod")
    wait_for(lambda: answer() == texts[1])
    assert [container.process.poll() for container in cloud.started("serve_on_gpu")] == [0, None]
