"""What a command declares to Modal: its functions, their images, and the cores and memory that they ask for."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from packaging.utils import canonicalize_name

import staticfire_images as images
from staticfire.cloud import launch
from staticfire.cloud.command_line import Command, read_command
from staticfire.cloud.stage import all_stages, find_stage
from staticfire.config.errors import InputError
from staticfire.config.flags import build_config
from staticfire.costs.host import HOST_GIB_VARIABLE, cpu_host
from staticfire.costs.prices import Host, Prices
from staticfire.data.preview import Preview
from staticfire.models.base import Base
from staticfire.train.job import TrainingJob
from staticfire.train.limits import host_on_cpu, host_to_train, inference_host, limits_of
from staticfire.train.quote import quote_job
from tests.running import ROOT, task_builder
from tests.standins.modal_containers import pulled_in

LLAMA_8B = {"model_type": "llama", "hidden_act": "silu", "vocab_size": 128_256, "hidden_size": 4096}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14_336}
FP32_GIB_OF_8B = 4 * 8.03e9 / 2**30
FIRST = "conduct prepare_on_cpu"


def command(line):
    return read_command(shlex.split(line), all_stages())


def config_of(stage, **flags):
    return build_config(find_stage(stage).config, flags)


def pretraining(**flags):
    return task_builder(config_of("train_diffusion", steps=1000, **flags)).filled(32_768, None)


@pytest.mark.parametrize(
    ("words", "functions"),
    [
        ("train_lm --base a/b", f"{FIRST} train_lm_on_gpu"),
        ("train_diffusion --json --publish=me/a", f"{FIRST} train_diffusion_on_gpu export_on_cpu"),
        ("train_diffusion --config job.toml", ""),
        ("train_diffusion --config job.toml --no-dry-run", f"{FIRST} train_on_cluster export_on_cpu"),
        ("train_diffusion --steps many", ""),
        ("generate --run r --prompt --dry-run", f"{FIRST} use_on_gpu"),
        ("serve --run r", FIRST),
        ("train_drafter --data d", f"{FIRST} train_drafter_on_gpu"),
        ("prepare_data", FIRST),
        ("export --run r", "conduct export_on_cpu"),
        ("train_scheduler --data d --skip-world-model", f"{FIRST} train_strategist_on_gpu export_on_cpu"),
        ("gpu_check --gpu T4", "check_on_gpu"),
    ],
)
def test_a_command_declares_only_the_functions_that_it_may_call(words, functions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text('dry-run = true\npublish = "me/a"\nnodes = 2\ngpu = "H100:8"')
    assert command(f"modal run ../modal_app.py::{words}").functions == set(functions.split())


@pytest.mark.parametrize("line", ["modal deploy modal_app.py", "mine.py run", "modal run mine.py::train_lm"])
def test_a_deployment_and_other_programs_get_every_function(line):
    assert command(line) == Command(functions=None)


def test_a_program_that_imports_the_app_gets_the_cluster_that_its_own_command_names():
    assert command("mine.py --nodes 3") == Command(functions=None, nodes=3, gpus="H100:8")
    declared = command("modal run mine.py::go --nodes 2 --gpu h200:8")
    declared.require_declared(find_stage("train_diffusion"), config_of("train_diffusion", nodes=2, gpu="H200:8"))
    with pytest.raises(InputError, match="size and GPU"):  # which would be billed at another rate than the cap's
        declared.require_declared(find_stage("train_diffusion"), config_of("train_diffusion", nodes=2, gpu="H100:8"))


def test_detaching_and_a_cluster_are_read_from_the_words():
    found = command("modal run -d /site/staticfire/cli/app/modal_app.py::train_diffusion --nodes 4 --gpu h200:8")
    assert (found.detached, found.nodes, found.gpus) == (True, 4, "H200:8")
    assert not command("modal run modal_app.py::generate --run r --prompt --detach").detached


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"gpu": "auto:8"}, "Name one"), ({"device": "cpu"}, "may be metered"), ({}, "without a cluster of this size")],
)
def test_a_cluster_that_could_not_have_rdma_is_refused(flags, cause):
    with pytest.raises(InputError, match=cause):
        Command().require_declared(
            find_stage("train_diffusion"), config_of("train_diffusion", **{"nodes": 2, "gpu": "H100:8"} | flags)
        )


def test_every_package_of_every_image_is_pinned():
    lines = images.CONSTRAINTS_FILE.read_text().splitlines()
    assert all(re.fullmatch(r"[a-z0-9.-]+==[0-9a-z.]+", line) for line in lines)
    pins, remedy = dict(line.split("==") for line in lines), "run `python -m staticfire_images.lock`"
    assert all(pins.get(canonicalize_name(name)) == images.VERSIONS[name] for name in images.INSTALLED), remedy
    if sys.platform == "linux" and sys.version_info[:2] == (3, 11):  # elsewhere they bring other packages
        assert {canonicalize_name(each.name) for each in pulled_in(images.INSTALLED)} <= pins.keys(), remedy


@pytest.mark.slow
def test_the_images_python_is_not_the_laptops():
    program = """if True:
        import collections, sys, modal, staticfire.costs.host, staticfire.features.scripts.environment
        for name in ("debian_slim", "micromamba"):
            build = getattr(modal.Image, name)
            setattr(modal.Image, name, lambda build=build, **given: print(given["python_version"]) or build(**given))
        sys.version_info = collections.namedtuple("Version", "major minor micro")(3, 13, 0)
        import staticfire_images"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split() == ["3.11", "3.11"]


def test_host_memory_follows_the_copies_of_the_model():
    workload = pretraining(size="xl", gpu="H100").task.workload()
    model, snapshot = 4 * workload.parameters / 2**30, workload.checkpoint_bytes / 2**30
    assert host_to_train(pretraining(size="small", gpu="L4")) == Host(2, 16)
    assert model + snapshot + 5 < host_to_train(pretraining(size="xl", gpu="H100")).gib < 2 * (model + snapshot) + 5

    shape = {"d_model": 4096, "n_heads": 32, "d_ff": 11_008, "n_layers": 16, "gpu": "H100:8"}
    model = 4 * pretraining(**shape).task.workload().parameters / 2**30
    either, sharded = (host_to_train(pretraining(**shape, fsdp=fsdp)) for fsdp in (None, True))
    assert (either.cores, either.gib - sharded.gib > 6 * model) == (16, True)


def test_a_base_is_never_whole_on_the_host_unless_it_is_merged_or_sharded_there(tmp_path):
    base = Base("8b", "8b", LLAMA_8B | {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5}, tmp_path)
    causal, hybrid = (
        host_to_train(
            task_builder(config_of(stage, base="8b", lora_rank=16, gpu="L4"), base=base).filled(128_256, 512)
        ).gib
        for stage in ("train_sft", "train_diffusion")
    )
    assert causal < FP32_GIB_OF_8B + 7 < FP32_GIB_OF_8B + causal < hybrid
    replicated, sharded = (
        host_to_train(
            task_builder(
                config_of("train_sft", base="8b", all_weights=True, gpu="H200:2", fsdp=fsdp), base=base
            ).filled(128_256, 512)
        ).gib
        for fsdp in (False, None)
    )
    assert sharded - replicated > FP32_GIB_OF_8B / 2


def test_preparing_using_and_exporting_have_room_for_their_model(tmp_path, workspace):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    use, export = config_of("generate", model=str(tmp_path)), config_of("export", model=str(tmp_path), out="a")
    assert min(host_on_cpu(use, workspace).gib, inference_host(use, workspace).gib) > FP32_GIB_OF_8B
    assert host_on_cpu(export, workspace).gib > 2 * FP32_GIB_OF_8B

    tuning = config_of("train_sft", base=str(tmp_path))
    assert host_on_cpu(tuning, workspace) == cpu_host()
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "staticfire.json").write_text(json.dumps({"format_version": 1, "base": {"config": LLAMA_8B}}))
    assert host_on_cpu(tuning, workspace).gib > FP32_GIB_OF_8B


@pytest.mark.parametrize(("size", "too_large"), [("base", False), ("large", True), ("xl", True)])
def test_the_estimate_and_the_cap_price_the_host_and_a_large_checkpoint_gets_a_warning(size, too_large, workspace):
    job, data = pretraining(size=size, gpu="H100"), Preview(32_768, 10**12, True, "")
    quote = quote_job(job, job, data, None, workspace)
    plan, prices = quote.chosen(), Prices()
    rate = prices.usd_per_second("H100") + (plan.host.gib - 16) * prices.gib
    assert (plan.host.gib > 16) == (size == "xl")
    assert (plan.usd_per_hour / 3600, limits_of(job, rented=True).usd_per_second) == pytest.approx((rate, rate))
    assert any("30 seconds that a preemption leaves" in text for text in quote.warnings_for(plan)) == too_large


def test_a_cluster_that_needs_more_memory_than_it_was_declared_with_says_how_much(monkeypatch):
    shape = {"d_model": 4096, "n_heads": 32, "d_ff": 11_008, "n_layers": 16}
    asked = config_of("train_diffusion", gpu="H100:8", nodes=2, steps=10, max_usd=1000, **shape)
    data = Preview(32_768, 10**12, True, "")
    with pytest.raises(InputError, match=HOST_GIB_VARIABLE) as refusal:
        launch._check_training(TrainingJob.of(asked), data, None)
    monkeypatch.setenv(HOST_GIB_VARIABLE, re.search(r"=(\d+)", str(refusal.value))[1])
    assert launch._check_training(TrainingJob.of(asked), data, None) == "H100:8"
    monkeypatch.setenv(HOST_GIB_VARIABLE, "64GB")
    with pytest.raises(InputError, match="whole GiB"):
        cpu_host()
