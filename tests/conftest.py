import functools
import gc
import os
import tempfile

# Before any library reads them. One thread makes weights comparable across processes, and no test may
# find a real account or reach a real Hub.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_ENDPOINT": "http://127.0.0.1:9", "HF_HUB_DISABLE_TELEMETRY": "1"}
for _name in list(os.environ):
    if _name.lower().endswith("_proxy") or _name.startswith(
        ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "KAGGLE_", "MODAL_", "WANDB_")
    ):
        del os.environ[_name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or else each of hundreds of children compiles the source
_HF_HOME = tempfile.TemporaryDirectory()  # or else a test would find the models that this machine has downloaded
os.environ["HF_HOME"] = _HF_HOME.name
os.environ["KAGGLE_API_ENDPOINT"] = "http://127.0.0.1:9"

import pytest  # noqa: E402

from tests.standins import simulated_cuda  # noqa: E402

NO_GPU = "no CUDA device"
if os.environ.get("SIMULATED_GPU"):  # before anything imports torch
    try:
        simulated_cuda.plug_in(os.environ["SIMULATED_GPU"])
    except simulated_cuda.NoSimulation as error:
        NO_GPU = str(error)

from staticfire.config.workspace import Workspace  # noqa: E402
from tests.running import prose  # noqa: E402
from tests.standins.hub_server import HubStandIn  # noqa: E402


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("STATICFIRE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    return Workspace()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "notes.txt"
    path.write_text(prose(30_000), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """The folder of a small pretrained model, by its family."""
    from tests.bases import save_base

    return functools.cache(lambda family="llama": save_base(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    from tests.bases import pairs, write_rows

    return write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", pairs())


@pytest.fixture(scope="session")
def system(tmp_path_factory):
    from tests.systems import write_system

    return write_system(tmp_path_factory.mktemp("system"))


@pytest.fixture(scope="session")
def scheduler_base(tmp_path_factory):
    """With room for a transition, and a head that can be sure of an answer although LoRA leaves it frozen."""
    from tests.bases import byte_level_tokenizer, random_model

    folder, model = tmp_path_factory.mktemp("scheduler"), random_model("llama", max_position_embeddings=256)
    model.model.norm.weight.data *= 4
    model.save_pretrained(folder)
    byte_level_tokenizer("llama").save_pretrained(folder)
    return folder


@pytest.fixture
def simulate():
    """Turns the simulated card into a model, for this test. The test is skipped without that card."""
    if not (card := simulated_cuda.plugged_in()):
        pytest.skip("this needs the simulated card")
    from staticfire_kernels import varlen_kernel

    def become(model, gib=None):
        gc.collect()
        varlen_kernel.cache_clear()
        card.become(model, gib)
        return card

    yield become
    become(os.environ["SIMULATED_GPU"])


@pytest.fixture(params=["T4", "H100"] if simulated_cuda.plugged_in() else ["real"])
def each_card(request):
    """Runs a test on the oldest and the newest simulated card, or else once on the real one. Others run on an L4."""
    if request.param != "real":
        request.getfixturevalue("simulate")(request.param)


@pytest.fixture
def hub(monkeypatch):
    """For child processes only: the Hub's client reads its address when it is imported."""
    server = HubStandIn()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.close()


def pytest_configure(config):
    # Here and not in pyproject.toml, which the GPU check's container does not have.
    config.addinivalue_line("markers", "slow: fault and end-to-end tests, run by `make test-all`")
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")


def pytest_runtest_teardown():
    # Every trainer collects garbage, and would walk all that the libraries have loaded each time.
    if not os.environ.get("SIMULATED_GPU"):  # where what is never freed would count as the card's memory
        gc.collect()
        gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip(NO_GPU)
