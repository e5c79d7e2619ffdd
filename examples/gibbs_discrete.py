"""Find the week in which a rate of failures changed, by Gibbs sampling a discrete parameter."""

import argparse

import torch
from torch import distributions as dist

import torchmc as mc

NUM_WEEKS = 100
TRUTH = {"change": 40, "before": 3.0, "after": 1.2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    length = 100 if parser.parse_args().quick else 1000

    torch.manual_seed(0)
    weeks = torch.arange(NUM_WEEKS)
    rates = torch.where(weeks < TRUTH["change"], TRUTH["before"], TRUTH["after"])
    counts = torch.poisson(rates).double()
    earlier = counts.cumsum(0) - counts

    def by_week(values):
        """`[chain, week]`: the log likelihood if the change came in that week."""
        before, after = values["before"][:, None], values["after"][:, None]
        first = earlier * before.log() - weeks * before
        return first + (counts.sum() - earlier) * after.log() - (NUM_WEEKS - weeks) * after

    def log_likelihood(values):
        return by_week(values).gather(1, values["change"][:, None])[:, 0]

    prior = {
        "change": dist.Categorical(torch.ones_like(counts)),
        "before": dist.LogNormal(0.0, 1.5),
        "after": dist.LogNormal(0.0, 1.5),
    }
    # The week has an exact conditional. The rates have none, so HMC moves them.
    kernel = mc.Gibbs(
        {
            "change": lambda values: dist.Categorical(logits=by_week(values)),
            ("before", "after"): mc.HMC(),
        }
    )
    init = {"change": NUM_WEEKS // 2, "before": counts.mean(), "after": counts.mean()}
    target = mc.Target(log_likelihood, prior)
    chains = mc.sample(target, kernel, init=init, num_warmup=length, num_samples=length, seed=0)
    print(chains.summary())

    print(f"Simulated from {TRUTH}. The likeliest weeks of change:")
    shares = chains.expectation(lambda values: values["change"][:, None] == weeks)
    for share, week in zip(*shares.topk(3), strict=True):
        print(f"  week {week}: {share:.0%}")


if __name__ == "__main__":
    main()
