"""How often `infer` misses a mode of a random mixture, and whether it then warns.

Run as `python examples/benchmarks/hidden_modes.py [--quick]`. Each mixture has two to four modes
whose widths differ up to fourfold. They are Gaussian, skewed or heavy-tailed, along turned axes.
"""

import argparse
import warnings

import numpy as np
from scipy import special, stats

import torchmc as mc

# A mode's share is wrong if it is off by more than infer's tolerance.
LIMIT = 0.04
SHAPES = [
    lambda z: -(z**2) / 2,
    lambda z: 2 * z - 4 * np.exp(z / 2),
    lambda z: -4 * np.log1p(z**2 / 7),
]


def run(dim, seed):
    """Whether a mode was missed, whether the run warned, and its evaluations."""
    rng = np.random.default_rng([dim, seed])
    count, shape = rng.integers(2, 5), SHAPES[seed % len(SHAPES)]
    masses, centres = rng.dirichlet(np.full(count, 4.0)), rng.uniform(-5, 5, (count, dim))
    turns = np.linalg.qr(rng.normal(size=(count, dim, dim)))[0]
    widths = np.outer(4 ** -rng.uniform(size=count), np.geomspace(0.3, 1, dim))

    def parts(points):
        along = np.einsum("kij,nki->nkj", turns, points[:, None] - centres) / widths
        return (shape(along) - np.log(widths)).sum(2) + np.log(masses)

    prior = [stats.uniform(-10, 20)] * dim
    target = mc.BlackBox(lambda x: special.logsumexp(parts(x), 1), prior, vectorized=True)
    with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
        posterior = mc.infer(target, max_evaluations=12_000, seed=seed, progress=False)
    shares = posterior.weights.numpy() @ special.softmax(parts(posterior.samples.numpy()), 1)
    return abs(shares - masses).max() > LIMIT, bool(posterior.warnings), posterior.num_evaluations


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one mixture")
    quick = parser.parse_args().quick
    print("| Parameters | Mixtures | Missed, with no warning | Warned | Median evaluations |")
    for dim in [2] if quick else [2, 4, 6]:
        missed, warned, spent = np.transpose([run(dim, seed) for seed in range(1 if quick else 9)])
        cells = dim, len(spent), (missed > warned).sum(), warned.sum(), f"{np.median(spent):,.0f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
