"""Data in the forms that users have."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchmc as mc

INPUTS = np.random.default_rng(0).normal(size=(12, 2))
INPUTS[-3:] = INPUTS[0]
LABELS = INPUTS[:, 0] + INPUTS[:, 1] > 0
FRAME = pd.DataFrame(INPUTS, columns=["depth", "age"])
POINT = {"lengthscale": [0.8, 1.7]}


def estimate(inputs, labels, point=POINT, **options):
    target = mc.gp.GPClassification(inputs, labels, **options)
    torch.manual_seed(0)
    return target(point).item()


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (LABELS.astype(int), (0, 1)),
        (np.where(LABELS, 1.0, -1.0), (-1, 1)),
        (torch.tensor(LABELS)[:, None], (False, True)),
        (list(torch.tensor(LABELS + 1)), (1, 2)),
        (np.where(LABELS, "yes", "no"), ("no", "yes")),
        (np.where(LABELS, "a", "b").tolist(), ("a", "b")),
        (pd.Series(np.where(LABELS, "a", "b"), range(12, 0, -1), "category"), ("a", "b")),
        (pd.Series(LABELS, dtype="boolean"), (False, True)),
        (pd.DataFrame({"label": LABELS}), (False, True)),
    ],
)
def test_every_coding_of_the_labels_gives_the_same_estimate(labels, classes):
    assert estimate(INPUTS, labels) == estimate(INPUTS, LABELS)
    assert mc.gp.GPClassification(INPUTS, labels).classes == classes


@pytest.mark.parametrize(
    "inputs",
    [
        INPUTS.tolist(),
        torch.tensor(INPUTS, requires_grad=True),
        torch.tensor(INPUTS).float(),
        INPUTS.astype(np.float32),
        FRAME,
        FRAME.convert_dtypes(),
        INPUTS * [1e-9, 1e9] + [1e-6, 1e12],
    ],
)
def test_every_form_of_the_inputs_gives_the_same_estimate(inputs):
    assert estimate(inputs, LABELS) == pytest.approx(estimate(INPUTS, LABELS), abs=1e-5)


def test_a_constant_column_changes_nothing():
    wider, point = np.c_[INPUTS, np.full(12, 0.1)], {"lengthscale": [0.8, 1.7, 0.01]}
    assert estimate(wider, LABELS, point) == pytest.approx(estimate(INPUTS, LABELS))
    found = mc.gp.GPClassification(wider, LABELS).predict_proba([[0.3, 0.2, 7.0]], point)
    expected = mc.gp.GPClassification(INPUTS, LABELS).predict_proba([[0.3, 0.2]], POINT)
    torch.testing.assert_close(found, expected)


def test_without_standardising_length_scales_are_in_the_units_of_the_inputs():
    point = {"lengthscale": INPUTS.std(0, ddof=1) * POINT["lengthscale"]}
    found = estimate(INPUTS, LABELS, point, standardize=False)
    assert found == pytest.approx(estimate(INPUTS, LABELS))


def test_new_columns_are_matched_by_name():
    target = mc.gp.GPClassification(FRAME, LABELS)
    shuffled = FRAME.assign(note="unused")[["age", "note", "depth"]]
    assert torch.equal(target.predict_proba(shuffled, POINT), target.predict_proba(INPUTS, POINT))
    with pytest.raises(ValueError, match=r"lacks the training columns \['depth'\]"):
        target.predict_proba(FRAME[["age"]], POINT)
    with pytest.raises(ValueError, match=r"shape \[2\]; expected \[rows, 2\]"):
        target.predict_proba(INPUTS[0], POINT)


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (INPUTS, np.arange(12) % 3, "3 classes"),
        (INPUTS, ["a"] * 12, "only one class"),
        (INPUTS, LABELS[1:], r"expected \[12\]"),
        (INPUTS, [*LABELS[1:], np.nan], "missing value in row 11"),
        (INPUTS, ["a"] * 11 + [None], "missing value in row 11"),
        (INPUTS, pd.Series([pd.NA, *LABELS[1:]], dtype="boolean"), "missing value in row 0"),
        (np.r_[INPUTS[1:], [[0, np.inf]]], LABELS, "row 11, column 1"),
        ([[None, 0.0], *INPUTS[1:].tolist()], LABELS, "missing.*row 0, column 0"),
        (FRAME.assign(age=pd.array([1] * 11 + [pd.NA])), LABELS, "missing.*row 11, column 'age'"),
        (FRAME.assign(age="old"), LABELS, "must hold numbers"),
        (np.zeros((0, 2)), [], "at least one"),
        (np.zeros((12, 2, 2)), LABELS, r"expected \[rows, columns\]"),
        (np.zeros(10_001), np.arange(10_001) % 2, "limit is 10,000"),
    ],
)
def test_bad_data_is_refused_with_its_cause(inputs, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.gp.GPClassification(inputs, labels)


def test_bad_options_and_values_are_refused():
    for options in ({"link": "logistic"}, {"approximation": "vi"}, {"num_importance_draws": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            mc.gp.GPClassification(INPUTS, LABELS, **options)
    with pytest.raises(MemoryError, match="fewer draws"):
        mc.gp.GPClassification(INPUTS, LABELS, num_importance_draws=10**13)
    target = mc.gp.GPClassification(INPUTS, LABELS)
    for point, message in [
        ({"length": [1, 1]}, r"names \['lengthscale'\]"),
        ({"lengthscale": [1, 1, 1]}, r"of shape \[2\]"),
        ({"lengthscale": torch.ones(3, 2)}, "holds 3 points"),
        ({"lengthscale": [1, -1]}, "outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            target.estimator_noise(point)


def test_glass():
    inputs, is_window = mc.gp.load_glass()
    assert (inputs.shape, int(is_window.sum())) == ((214, 9), 163)
    assert inputs[0, :3].tolist() == [1.52101, 13.64, 4.49]
    white, _ = mc.gp.load_glass(whiten=True)
    torch.testing.assert_close(white.T @ white / 213, torch.eye(9, dtype=torch.float64))
