import pytest
from support.grammars import TextProbe


@pytest.fixture(scope="session")
def probe(sluice, tmp_path_factory):
    with TextProbe(sluice.program, tmp_path_factory.mktemp("vocabulary")) as opened:
        yield opened


@pytest.fixture
def schema_count(request):
    return request.config.getoption("--schemas")
