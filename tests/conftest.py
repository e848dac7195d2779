from pathlib import Path

import jax
import pytest
from hypothesis import Phase, settings

PHASES = [Phase.explicit, Phase.generate]  # to shrink a failing model can take minutes
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=20, phases=PHASES
)
settings.load_profile("quick")

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def data():
    """The folder of public multi-site tables, which is no part of the repository."""
    if not DATA.is_dir():
        pytest.skip(f"the public data sets are not at {DATA}")
    return DATA


@pytest.fixture(scope="module", autouse=True)
def room_for_compiled_code():
    """Each compiled function holds some of the 65,530 mappings that Linux allows a process."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
