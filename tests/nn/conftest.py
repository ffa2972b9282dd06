import pytest

from qgemm._core.formats import SCHEMES
from qgemm._ops.prepacked import prepacked_format


@pytest.fixture
def prepacking(monkeypatch):
    """Layers prepack on the CPU too, as they do on Hopper."""
    monkeypatch.setattr("qgemm._ops.prepacked.ON_EVERY_DEVICE", True)


@pytest.fixture(
    params=[
        *SCHEMES,
        *(f"{name} prepacked" for name, each in SCHEMES.items() if prepacked_format(each)),
    ]
)
def format(request):
    """Every scheme, and again with prepacked weights if it has a layout for them."""
    name, _, prepacked = request.param.partition(" ")
    if prepacked:
        request.getfixturevalue("prepacking")
    return name
