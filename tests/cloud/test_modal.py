"""The real `modal` command and container entry point, against the stand-in."""

import json
import pickle
import shutil
import signal
import subprocess
import sys

import pytest

from staticfire.costs.host import HOST_GIB_VARIABLE
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Prices
from tests.running import ROOT, arguments, logged_steps, prose, train, training, wait_for, weights
from tests.standins.hub_server import TOKEN
from tests.standins.modal_containers import can_isolate
from tests.standins.modal_server import ModalStandIn

GPU = "train_diffusion_on_gpu"
slow = pytest.mark.slow


@pytest.fixture
def cloud(tmp_path):
    if not can_isolate():
        pytest.skip("the stand-in mounts volumes with `unshare -rm`, which needs Linux with user namespaces")
    (tmp_path / "modal").mkdir()
    server = ModalStandIn(tmp_path / "modal")
    yield server
    server.close()
    print(server.logs())
    assert not server.classes_on_the_wire()
    for job in (container.job for container in server.containers if container.job):
        assert job.get("paid_until") or job["flags"].keys() & {"max_usd", "budget"}, "a call without a cap"
    for resources in (container.function.resources for container in server.containers):  # or else more is billed
        assert resources.milli_cpu_max == resources.milli_cpu > 0
        assert resources.memory_mb_max == resources.memory_mb > 0


def launch(cloud, stage, *flags, detach=False, cwd=ROOT, env=None):
    options = ["--write-result", cloud.folder / "result.json", *["--detach"] * detach]
    return cloud.start("run", *options, f"modal_app.py::{stage}", *flags, cwd=cwd, env=env)


def result_of(cloud, client):
    out, err = client.communicate(timeout=300)
    assert client.returncode == 0, out + err
    return json.loads((cloud.folder / "result.json").read_text())


def failure_of(client):
    out, err = client.communicate(timeout=300)
    assert client.returncode != 0
    return out + err


def training_container(cloud, attempt=0, beyond_step=0):
    """Wait until a GPU container is in the middle of run `r`."""
    container = wait_for(lambda: cloud.started(GPU)[attempt:])[0]
    run = container.views["vo-staticfire-runs"].folder / "r"
    wait_for(lambda: max(logged_steps(run), default=0) > beyond_step)
    return container


def billed(containers):
    """USD a second, by what they asked Modal for."""
    prices, asked = Prices(), [container.function.resources for container in containers]
    gpus = sum(
        prices.gpus[r.gpu_config.gpu_type].usd_per_second * r.gpu_config.count for r in asked if r.gpu_config.count
    )
    return gpus + sum(r.milli_cpu / 1000 * prices.core + r.memory_mb / 1024 * prices.gib for r in asked)


def attempts(cloud):
    return json.loads((cloud.volume("runs") / "r" / "ledger.json").read_text())["attempts"]


@pytest.mark.slow
def test_a_preempted_run_ends_with_the_weights_of_the_local_runner(cloud, text_file, workspace):
    client = launch(cloud, *training(text_file, run="r", steps=150, fresh=True))
    training_container(cloud).preempt()
    result = result_of(cloud, client)

    assert (result["status"], result["step"]) == ("finished", 150)
    first, second = cloud.started(GPU)
    assert first.output is None, "a preempted attempt must not report success"
    assert "Resuming from step" in second.log
    assert [attempt["outcome"] for attempt in attempts(cloud)] == ["interrupted", "finished"]
    assert "Training a tokenizer" in cloud.started("prepare_on_cpu")[0].log
    assert "tokenizer" not in first.log
    assert [c.function.resources.gpu_config.gpu_type for c in cloud.containers] == ["", "", "L4", "L4"]
    assert [path.name for path in cloud.volume("runs").iterdir()] == ["r"], "--fresh must act once"
    builds = {name: image.torch for name, image in cloud.declared().items()}
    assert builds == {"conduct": None, "prepare_on_cpu": "cpu", "tokenize_on_cpu": "cpu", GPU: "cuda"}
    assert sum(image.commands[-1].count("/uv pip install") for image in cloud.images()) == 3
    assert all("--constraints" in words for image in cloud.images() for words in image.installs)
    assert logged_steps(cloud.volume("runs") / "r") == list(range(10, 151, 10))
    assert train(text_file, run="r", steps=150).result["metrics"] == result["metrics"]
    assert weights(cloud.volume("runs") / "r") == weights(workspace.runs / "r")


def test_help_lists_the_flags_without_a_login_or_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "modal", "run", "modal_app.py::train_diffusion", "--help"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--ar-fraction" in shown.stdout
    assert " torch\n" not in shown.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"gpu": "A1000"}, "no GPU 'A1000'"),
        ({"text_field": "body"}, "has no columns"),
        pytest.param({"d_model": 4096, "n_layers": 64, "gpu": "T4"}, "does not fit", marks=slow),
        pytest.param({"max_usd": 0.001}, "preparing the data, starting L4", marks=slow),
    ],
)
def test_mistakes_are_refused_on_the_laptop(cloud, text_file, flags, cause):
    client = launch(cloud, *training(text_file, **flags))
    output = failure_of(client)
    assert (client.returncode, cause in output, "Traceback" in output) == (2, True, False), output
    assert not cloud.containers
    assert not cloud.sent("VolumePutFiles")


@slow
def test_data_is_uploaded_once_and_a_finished_run_starts_no_gpu(cloud, tmp_path):
    (folder := tmp_path / "my texts (2)").mkdir()
    (folder / "large.txt").write_text(prose(4_500_000), encoding="utf-8")  # travels as a blob
    words = training(folder, steps=2, gpu="a100")
    first = result_of(cloud, launch(cloud, *words))
    uploads = len(cloud.sent("VolumePutFiles"))
    assert result_of(cloud, launch(cloud, *words)) == first
    assert len(cloud.sent("VolumePutFiles")) == uploads
    (container,) = cloud.started(GPU)
    resources = container.function.resources
    assert (resources.gpu_config.gpu_type, resources.milli_cpu, resources.memory_mb) == ("A100", 2000, 16384)
    assert train(folder, steps=2).result["run"] == first["run"]


@slow
def test_a_prepared_name_trains_and_a_run_name_alone_extends(cloud):
    prepared = result_of(cloud, launch(cloud, "prepare_data", "--vocab-size", 300))
    assert result_of(cloud, launch(cloud, *training(prepared["data"], run="r", steps=2)))["step"] == 2
    assert result_of(cloud, launch(cloud, "train_diffusion", "--run", "r", "--steps", 4))["step"] == 4


@slow
def test_bad_input_found_in_a_container_is_not_retried(cloud, text_file, tmp_path):
    result_of(cloud, launch(cloud, *training(text_file, run="r", steps=2)))
    (other := tmp_path / "other.txt").write_text(prose(20_000, seed=1), encoding="utf-8")
    client = launch(cloud, *training(other, run="r", steps=2))
    assert "gives other tokens" in failure_of(client)
    assert client.returncode == 2
    assert (len(cloud.started("prepare_on_cpu")), len(cloud.started(GPU))) == (2, 1)


@slow
def test_a_detached_run_survives_the_laptop_its_conductor_and_a_kill(cloud, text_file, workspace):
    client = launch(cloud, *training(text_file, run="r", steps=300, ckpt_every=50), detach=True)
    first = training_container(cloud, beyond_step=60)
    client.kill()
    cloud.started("conduct")[0].preempt()
    first.signal(signal.SIGKILL)
    wait_for(lambda: cloud.started("conduct")[-1].output)

    assert len([1 for name, _, container in cloud.requests if name == "FunctionMap" and not container]) == 1
    assert len(cloud.started("conduct")) == 2
    assert len(cloud.sent("FunctionMap")) == 3, "the second conductor must find the first one's calls"
    assert [attempt["outcome"] for attempt in attempts(cloud)] == ["lost", "finished"]
    train(text_file, run="r", steps=300)
    assert weights(cloud.volume("runs") / "r") == weights(workspace.runs / "r")


@slow
def test_a_run_longer_than_a_container_may_live_carries_on(cloud, text_file, workspace):
    client = launch(cloud, *training(text_file, run="r", steps=3), env={"STATICFIRE_LEG_SECONDS": "0"})
    assert result_of(cloud, client)["status"] == "finished"
    assert [attempt["to_step"] for attempt in attempts(cloud)] == [1, 2, 3, 3]
    assert len(cloud.started("prepare_on_cpu")) == 1
    train(text_file, run="r", steps=3)
    assert weights(cloud.volume("runs") / "r") == weights(workspace.runs / "r")


@slow
def test_a_second_launch_cannot_write_a_running_run_and_a_cancellation_saves(cloud, text_file):
    words = training(text_file, run="r", steps="1M", no_compile=True)
    launch(cloud, *words)
    container = training_container(cloud)
    assert "runs/r is in use" in failure_of(launch(cloud, *words))
    container.signal(signal.SIGUSR1)
    assert wait_for(lambda: container.output)["result"].status != 1
    result = json.loads((cloud.volume("runs") / "r" / "result.json").read_text())
    assert (result["status"], result["step"] > 0) == ("interrupted", True)


@slow
def test_the_hub_token_travels_only_as_a_secret_and_only_when_needed(cloud, text_file, hub):
    def carriers():  # the stand-in's own source, which names the token, is among the mounted files
        return {name for name, request, _ in cloud.requests if TOKEN in str(request)} - {"MountPutFile"}

    result_of(cloud, launch(cloud, *training(text_file, run="r", steps=2)))
    assert not carriers()
    result_of(cloud, launch(cloud, *training(text_file, run="r", steps=4, hf_repo="me/runs")))
    assert any("step_000000000004" in name for name in hub.repos["me/runs"].files)
    assert carriers() == {"SecretGetOrCreate"}
    assert TOKEN not in cloud.logs()


@slow
@pytest.mark.parametrize(
    ("old", "new", "missing"),
    [
        ('.add_local_file(_VERSIONS_FILE, "/root/staticfire_images/versions.txt")', "", "versions.txt"),
        ('"staticfire", "staticfire_kernels"', '"staticfire_kernels"', "No module named 'staticfire'"),
        ("sources(_WITH_CPU_TORCH)", 'sources(_install(modal.Image.debian_slim(), "rich"))', "named 'pydantic'"),
    ],
)
def test_the_stand_in_catches_what_an_image_lacks(cloud, tmp_path, old, new, missing):
    shutil.copy(ROOT / "modal_app.py", tmp_path)
    images = shutil.copytree(ROOT / "images" / "staticfire_images", tmp_path / "staticfire_images") / "__init__.py"
    assert old in images.read_text()
    images.write_text(images.read_text().replace(old, new))
    failure_of(launch(cloud, "prepare_data", *arguments(vocab_size=300), cwd=tmp_path))
    assert missing in cloud.logs()


@slow
def test_a_dry_run_starts_no_function_and_needs_no_image_or_payment_method(cloud, text_file):
    cloud.unpaid_gpus = ("L4",)
    assert len(result_of(cloud, launch(cloud, *training(text_file, dry_run=True)))["plans"]) == 6
    assert not cloud.containers
    assert not cloud.images()
    assert not cloud.sent("VolumePutFiles")


@slow
def test_a_preemption_a_kill_and_a_hang_stay_under_the_cap(cloud, text_file):
    rate = Prices().usd_per_second("L4")
    cap = rate * (4 * STARTUP_SECONDS + 48)
    client = launch(cloud, *training(text_file, run="r", steps="1B", ckpt_every=20, max_usd=cap))
    training_container(cloud).preempt()
    saved = wait_for(lambda: attempts(cloud)[0]["outcome"] == "interrupted" and attempts(cloud)[0]["to_step"])
    training_container(cloud, 1, saved + 40).signal(signal.SIGKILL)
    hung = training_container(cloud, 2, attempts(cloud)[1]["to_step"] + 40)
    hung.signal(signal.SIGSTOP)
    result = result_of(cloud, client)

    assert hung.process.returncode == -signal.SIGKILL, "only its watchdog can have done that"
    assert [attempt["outcome"] for attempt in attempts(cloud)] == ["interrupted", "lost", "lost", "paused"]
    assert (result["status"], result["reason"], result["usd_is_rehearsed"]) == ("paused", "max_usd", False)
    assert result["step"] > saved
    assert sum(container.seconds for container in cloud.started(GPU)) * rate < result["usd"] <= cap
    assert result_of(cloud, launch(cloud, "train_diffusion", "--run", "r", "--max-usd", cap))["status"] == "paused"
    assert len(cloud.started(GPU)) == 4, "with the money gone, no GPU starts"


@slow
def test_auto_the_default_cap_and_seeing_a_run_from_the_laptop(cloud, text_file, tmp_path):
    def local(*words):
        out, err = cloud.start(*words, "--json", cwd=ROOT, program="staticfire").communicate(timeout=120)
        return json.loads(out or err)

    assert local("runs")["runs"] == []
    client = launch(cloud, *training(text_file, run="r", steps=10, gpu="auto", tensorboard=True))
    said = client.communicate(timeout=300)[1]
    assert "capped at 2 USD" in said
    assert "Estimate on T4" in said
    assert cloud.started(GPU)[0].function.resources.gpu_config.gpu_type == "T4"

    (run,) = local("runs")["runs"]
    assert (run["where"], run["status"], run["step"], run["usd"] > 0) == ("modal", "finished", 10, True)
    assert local("runs", "--fetch", "r", "--out", tmp_path / "model")["status"] == "finished"
    assert weights(tmp_path) == weights(cloud.volume("runs") / "r")
    assert "exists already" in local("runs", "--fetch", "r", "--out", tmp_path / "model")["error"]
    assert local("report", "r", "--out", tmp_path / "r.html")["runs"] == ["r"]


@slow
@pytest.mark.parametrize(
    ("flags", "function", "nodes"),
    [({"gpu": "A100:2"}, GPU, 1), ({"gpu": "H200:8", "nodes": 2, "processes": 1}, "train_on_cluster", 2)],
)
def test_several_gpus_and_nodes_survive_a_preemption(cloud, text_file, workspace, flags, function, nodes):
    words = training(text_file, run="r", steps=150, lr=0.002, max_usd=50, **flags)
    client = launch(cloud, *words, env={HOST_GIB_VARIABLE: "130"})  # it travels in a secret, as credentials do
    containers = wait_for(lambda: cloud.started(function)[nodes - 1 :] and cloud.started(function))
    wait_for(lambda: logged_steps(containers[0].views["vo-staticfire-runs"].folder / "r"))
    torchruns = [container.child_environment("torch.distributed.run") for container in containers]
    for container in containers:
        container.preempt()
    result = result_of(cloud, client)

    assert "2 processes under DDP" in containers[0].log
    resources, clustered = containers[0].function.resources, nodes > 1
    assert (resources.rdma, "libibverbs1" in cloud.declared()[function].system_packages) == (clustered, clustered)
    assert [each.get("NCCL_NET") for each in torchruns] == ["IB" if clustered else None] * nodes
    assert all((each["TORCHINDUCTOR_COMPILE_THREADS"], each[HOST_GIB_VARIABLE]) == ("4", "130") for each in torchruns)
    assert (f"{resources.gpu_config.gpu_type}:{resources.gpu_config.count}", resources.memory_mb) == (
        flags["gpu"],
        130 * 1024,
    )
    assert [attempt["outcome"] for attempt in attempts(cloud)] == ["interrupted", "finished"]
    assert attempts(cloud)[0]["usd_per_second"] == pytest.approx(billed([*containers[:nodes], cloud.containers[0]]))
    local = train(text_file, run="r", steps=150, lr=0.002).result["metrics"]
    assert result["metrics"] == pytest.approx(local, rel=1e-3)


@slow
def test_gpu_check_runs_once_under_a_cap(cloud, tmp_path):
    out = tmp_path / "check.json"
    result = result_of(
        cloud, launch(cloud, "gpu_check", "--gpu", "T4", "--max-usd", 0.5, "--device", "cpu", "--out", out)
    )
    assert result == json.loads(out.read_text())
    assert (result["benchmarks"]["resume"]["weights_agree"], result["benchmarks"]["step"]["losses_agree"]) == (
        True,
        True,
    )
    (container,) = cloud.containers
    assert (container.function.timeout_secs + 2 * STARTUP_SECONDS) * billed([container]) <= 0.5
    (_, _, known_timeout), _ = pickle.loads(cloud.sent("FunctionMap")[0].pipelined_inputs[0].input.args)
    assert known_timeout == container.function.timeout_secs

    launch(cloud, "gpu_check", "--device", "cpu", "--out", out)
    wait_for(lambda: len(cloud.sent("DictUpdate")) == 2)
    cloud.containers[-1].preempt(grace_seconds=1)  # an import may swallow the signal, but not the kill
    timeouts = wait_for(lambda: (found := [each.function.timeout_secs for each in cloud.containers[1:]])[2:] and found)
    assert timeouts[2] < timeouts[0] - STARTUP_SECONDS, "another container gets only what is left of the cap"


@slow
def test_ctrl_c_without_detach_saves_and_stops(cloud, text_file):
    client = launch(cloud, *training(text_file, run="r", steps="1M", no_compile=True))
    training_container(cloud)
    client.send_signal(signal.SIGINT)
    client.communicate(timeout=120)
    wait_for(lambda: not any(container.running for container in cloud.containers))
    (attempt,) = attempts(cloud)
    assert (attempt["outcome"], attempt["to_step"] > 0) == ("interrupted", True)
