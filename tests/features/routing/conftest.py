import pytest

from tests.features.routing.encoders import save_encoder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))
