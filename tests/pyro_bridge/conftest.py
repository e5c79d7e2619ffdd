import pyro
import pytest


def pytest_itemcollected(item):
    # Most runs here are too short to converge, and need not.
    for message in "R-hat is", "The effective sample size", r"\d+ draws are too few", "num_chains=":
        item.add_marker(pytest.mark.filterwarnings(f"ignore:{message}"))


@pytest.fixture(autouse=True)
def _fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
