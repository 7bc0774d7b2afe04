"""Keep a model in memory, and answer OpenAI's API with it."""

from dataclasses import dataclass

from staticfire.cloud.calls import Answer, Backend, Job, WebFunction
from staticfire.cloud.launch import DEFAULT_INFERENCE_GPU, credentials, inference_flags
from staticfire.cloud.paid_calls import CONDUCTOR, PREPARE, PaidCall, enter, spawn_conductor
from staticfire.cloud.stage import Requirements, register
from staticfire.cloud.workflows import InferenceStage
from staticfire.config.console import counted, duration, say, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import flag
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import OTHER_USES
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Host, Prices
from staticfire.models.decoding.flags import MOST_CUDA_SLOTS
from staticfire.runs.promotions import promoted_model
from staticfire.serving.container import ENDING_SECONDS, JOB_VARIABLE, seconds_affordable
from staticfire.serving.endpoints import PREFIX, Endpoint
from staticfire.serving.engine import RoutingEngine, load_engine
from staticfire.serving.flags import KEY_VARIABLE, EndpointFlags, ServerFlags
from staticfire.serving.following import Served
from staticfire.train.limits import LEAST_CPU_USD

Config = ServerFlags
_LEAST_SECONDS = ENDING_SECONDS + 15  # to load the model and answer
_MOST_INPUTS = 1000  # of one container, beyond which requests wait at Modal
_SPARE_INPUTS = 16  # so that a request beyond a full queue reaches the server, which says so


class ServeResult(Result):
    """This result is returned when a local server has stopped, or once a Modal endpoint is deployed."""

    stage: str = "serve"
    name: str
    url: str
    """This is the base URL for OpenAI's clients, or a router's /route."""
    checkpoint: int | None = None
    answered: int | None = None

    def lines(self) -> list[str]:
        return [self.message]


def serve(config: Config, workspace: Workspace) -> ServeResult:
    from staticfire.serving.local import listen, serve_until_signalled, url_of

    if given := [flag(name) for name in (*config.given(EndpointFlags), "gpu", "max_usd") if name in config.given()]:
        warn(f"{' and '.join(given)} only {'count' if given[1:] else 'counts'} on Modal.")
    key = config.key()
    with listen(config) as listener:
        config = config.pinned(workspace)
        served = Served(config, workspace)
        name = config.served_name
        url = url_of(listener) + _path(isinstance(served.engine, RoutingEngine))
        serve_until_signalled(
            served,
            listener,
            f"Serving {' and '.join(config.model_names)} at {url}{', with a key' if key else ''}. Ctrl-C stops it.",
        )
    message = f"The server has stopped, after {counted(served.answered, 'answer')}."
    used = config.model_dump(include={"checkpoint"}, exclude_none=True)
    return ServeResult(name=name, url=url, answered=served.answered, message=message, **used)


def _path(routes: bool) -> str:
    return "/route" if routes else "/v1"


def check_model(config: Config, workspace: Workspace) -> Json:
    """Refuses what cannot be served, without loading the weights. Returns the flags for the endpoint's containers."""
    if not (found := config.finished(workspace)).routes or config.mode or config.other_runs:
        load_engine(config, workspace, "meta")
    return config.flags_for(found)


@dataclass(frozen=True, kw_only=True)
class ServeStage(InferenceStage[ServeResult]):
    """On Modal a CPU container checks the model and sizes its host. Then the laptop deploys the endpoint."""

    def functions(self, config: Config) -> frozenset[str]:
        return frozenset({CONDUCTOR, PREPARE})

    def start(self, config: Config, job: Job, backend: Backend) -> str:
        if given := [flag(name) for name in ("host", "port") if name in config.given()]:
            raise InputError(f"Modal gives the endpoint its address. Drop {given[0]}.")
        if not (config.proxy_auth or config.key_secret or config.key()):
            raise InputError(f"It would be public, so it needs a key. Set {KEY_VARIABLE}, or give --key-secret.")
        if config.key_secret and config.api_key:
            raise InputError("Give --key-secret or --api-key, and not both.")
        if config.key_secret:
            backend.require_secret(config.key_secret, KEY_VARIABLE)
        flags = inference_flags(config, DEFAULT_INFERENCE_GPU, backend.data, backend.runs, backend.home, timed=False)
        endpoint = Endpoint(
            name=config.served_name,
            model=str(config.run or config.model),
            ledger=config.run if config.run and not promoted_model(config.run, backend.runs) else OTHER_USES,
            launch=job.launch,
            gpu=flags["gpu"],
            max_usd=flags["max_usd"],
            proxy_auth=config.proxy_auth,
        )
        if (earlier := endpoint.stored(backend.runs)) and not earlier.proxy_auth and "proxy_auth" not in flags:
            raise InputError(
                f"The clients of {endpoint.name} may have no proxy token, which Modal now asks for. Give --proxy-auth "
                "once they have one, or --no-proxy-auth to let any request start the GPU."
            )
        _seconds_left(endpoint, backend, None, LEAST_CPU_USD)
        return spawn_conductor(backend, job.but(flags=flags | {"name": endpoint.name}, state=endpoint.as_json()))

    def conduct(self, job: Job, backend: Backend) -> Answer:
        endpoint = Endpoint.model_validate(job.state)
        kept = 3 * STARTUP_SECONDS * Prices.load().usd_per_second(endpoint.gpu)
        most_usd = endpoint.max_usd - endpoint.usd(backend.runs) - kept
        prepared, charge = PaidCall(backend, job, "prepare").on_cpu(PREPARE, most_usd)
        enter(charge.model_copy(update={"purpose": endpoint.purpose("prepare")}), backend, job.flags.get("run"))
        checked = job.but(flags=prepared.flags, host=prepared.host).as_json()
        result = prepared.result or Result.model_validate({"job": checked, "routes": prepared.as_json()["routes"]})
        return Answer(result=result.but(usd=round(charge.usd, 6)))

    def on_cpu(self, config: Config, workspace: Workspace) -> Answer:
        return super().on_cpu(config, workspace).but(routes=config.finished(workspace).routes)

    def conclude(self, config: Config, result: Result, backend: Backend) -> Result:
        if result.error:
            return result
        job = Job.model_validate((facts := result.as_json())["job"])
        seconds = _seconds_left(endpoint := Endpoint.model_validate(job.state), backend, job.host)
        assert job.host
        endpoint = endpoint.but(flags=job.flags)
        key = None if config.key_secret else config.key_of_endpoint()
        environment = credentials(job.flags) | {JOB_VARIABLE: job.model_dump_json()}
        web = WebFunction(
            app=endpoint.app,
            launch=job.launch,
            gpu=endpoint.gpu,
            host=job.host,
            idle_seconds=config.idle_seconds,
            inputs=min((config.slots or MOST_CUDA_SLOTS) + config.max_queue + _SPARE_INPUTS, _MOST_INPUTS),
            env=environment | ({KEY_VARIABLE: key} if key else {}),
            secret=config.key_secret,
            proxy_auth=config.proxy_auth,
        )
        say(f"Deploying the app {endpoint.app}.")
        if not endpoint.stored(backend.runs):  # so that `stop` finds it, even if this command dies now
            endpoint.write(backend.runs)
        url = backend.deploy(str(self.requires.function), web) + _path(facts["routes"])
        endpoint.but(url=url).write(backend.runs)
        message = (
            f"{endpoint.name} is served at {url}\n"
            f"{_how_to_call(config, bool(key or config.key_secret))}"
            f"A request starts {endpoint.gpu}, which ends after {config.idle_seconds} idle seconds. "
            f"--max-usd {endpoint.max_usd:g} leaves it {duration(seconds)} at most.\n"
            f"`staticfire runs` shows its cost, and `staticfire stop {PREFIX}{endpoint.name}` stops it."
        )
        used = {"checkpoint": job.flags["checkpoint"]} if "checkpoint" in job.flags else {}
        return ServeResult(name=endpoint.name, url=url, message=message, **used).but(usd=facts["usd"])


def _how_to_call(config: Config, has_own_key: bool) -> str:
    if not config.proxy_auth:
        return ""
    way = (
        "in the headers Modal-Key and Modal-Secret, beside your key"
        if has_own_key
        else "as their key, written ID.SECRET"
    )
    return f"Clients send a proxy token {way}. `modal workspace proxy-tokens create` makes one.\n"


def _seconds_left(endpoint: Endpoint, backend: Backend, host: Host | None, to_prepare: float = 0) -> float:
    """Returns how long one container could serve within the cap, and raises if that is too short."""
    spent = endpoint.usd(backend.runs)
    rate = Prices.load().usd_per_second(endpoint.gpu, host=host)
    if (seconds := seconds_affordable(endpoint.max_usd - spent - to_prepare, rate)) < _LEAST_SECONDS:
        earlier = f"Serving {endpoint.name} has cost {spent:.2f} USD so far, and the rest of " if spent else ""
        raise InputError(
            f"{earlier}--max-usd {endpoint.max_usd:g} does not cover starting {endpoint.gpu}. "
            f"Raise it to {endpoint.max_usd + (_LEAST_SECONDS - seconds) * rate + 0.01:.2f} at the least."
        )
    return seconds - ENDING_SECONDS


STAGE = register(
    ServeStage(
        name="serve",
        about=__doc__,
        config=Config,
        run=serve,
        result=ServeResult,
        prepare=check_model,
        requires=Requirements("serve_on_gpu", gpu=True, packages=("fastapi", "sse_starlette", "uvicorn")),
        recurs=False,
    )
)
