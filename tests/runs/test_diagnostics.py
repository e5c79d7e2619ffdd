import pytest

import torchmc as mc


@pytest.mark.filterwarnings("ignore::torchmc.SamplingWarning")
@pytest.mark.parametrize("name", mc.diagnostics.__all__)
def test_a_whole_run_is_pointed_to_its_samples(name):
    chains = mc.sample(mc.toys.Banana(), mc.RandomWalk(), num_warmup=0, num_samples=5, seed=0)
    with pytest.raises(TypeError, match=rf"{name}\(chains\.samples\)"):
        getattr(mc.diagnostics, name)(chains)
