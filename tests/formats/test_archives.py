"""Every stored archive opens whole, and serves a new run.

Run this file to write the archive of a new version. One that exists is never rewritten.
"""

import math
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from runs.models import quietly
from scipy import stats
from smc.problems import assert_evidence
from torch import distributions as dist

import torchmc as mc
from torchmc._evaluations.database import VERSION

FOLDER = Path(__file__).with_name("archives")
STORED = sorted(FOLDER.glob("*.sqlite"))


def simulate(p):
    if p["shift"] > 1:
        raise ArithmeticError("the solver gave up")
    return {"twice": 2 * p["pair"], "square": p["shift"] ** 2}


def model(archive):
    return mc.Simulator(
        simulate,
        lambda outputs, _: dist.Normal(outputs["twice"], 1.0),
        {"pair": dist.Normal(torch.zeros(2).double(), 1.0), "shift": dist.Normal(0.0, 1.0)},
        data=np.ones(2),
        reject_on=ArithmeticError,
        archive=archive,
    )


def test_the_present_version_is_stored():
    assert FOLDER / f"{VERSION}.sqlite" in STORED


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)
def test_a_stored_archive_opens_whole_and_serves_a_run(file, tmp_path):
    path = shutil.copy(file, tmp_path)
    table = mc.Archive(path).to_pandas()
    assert list(table["status"]) == list(np.where(table["shift"] > 1, "failed", "ok"))
    fine, failed = (table[table["status"] == status] for status in ("ok", "failed"))
    assert len(table) == 61 and set(failed["message"].str.contains("gave up")) == {True}
    assert np.array_equal(fine[["twice[0]", "twice[1]"]], 2 * fine[["pair[0]", "pair[1]"]])

    particles = quietly(mc.smc, model(path), max_evaluations=1000, seed=1)
    assert_evidence([particles], 2 * stats.norm.logpdf(1, 0, math.sqrt(5)) + stats.norm.logcdf(1))
    after = mc.Archive(path).to_pandas()
    assert len(after) > 900 and after[:61].equals(table)


if __name__ == "__main__" and not (new := FOLDER / f"{VERSION}.sqlite").exists():
    with tempfile.TemporaryDirectory() as live:
        quietly(mc.importance_sample, model(Path(live, "archive")), num_particles=60)
        with closing(sqlite3.connect(Path(live, "archive"))) as source:
            source.execute("VACUUM INTO ?", (str(new),))
