"""A compiled program and a UM-Bridge server as the model."""

import math
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import torch
from evaluations.waiting import eventually, is_gone
from runs.models import quietly
from torch import distributions as dist

import torchmc as mc

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

POINT = {"height": np.float64(1 / 3), "rate": np.float64(0.7)}
SHAPE = np.exp(-0.7 * np.arange(4))
DATA = np.array([1.2, 0.3, 0.4, 0.0])


def assert_conjugate(simulate, executor):
    """With the rate fixed, the height's posterior and the evidence are Gaussian."""
    prior = {"height": dist.Normal(0.0, 1.0)}
    model = mc.Simulator(
        simulate, lambda outputs, p: dist.Normal(outputs, 0.5), prior, data=DATA, executor=executor
    )
    found = quietly(mc.importance_sample, model, num_particles=200)
    covariance = torch.tensor(np.outer(SHAPE, SHAPE) + 0.25 * np.eye(4))
    exact = dist.MultivariateNormal(0 * covariance[0], covariance).log_prob(torch.tensor(DATA))
    assert abs(found.log_evidence - exact) < 4 * found.log_evidence_error < 0.5
    precision = 1 + SHAPE @ SHAPE / 0.25
    error = found.expectation()["height"] - SHAPE @ DATA / 0.25 / precision
    assert abs(error) < 4 / math.sqrt(precision * found.ess)


def test_a_programs_posterior_is_right(decay):
    with ProcessPoolExecutor(2, mp_context=get_context("fork")) as pool:
        assert_conjugate(mc.Program([decay, "args", "{{height}}", 0.7]), pool)


def test_arguments_standard_input_and_templates_keep_full_precision(decay, tmp_path):
    template, calls = tmp_path / "template", tmp_path / "calls"
    template.write_text("{height = {{height}}, rate = {{ rate:.3e}}}")
    programs = [
        mc.Program([decay, "args", "{{height}}", "{{rate}}"]),
        mc.Program([decay, "stdin"], stdin="{{height}}\n{{rate}}\n"),
        mc.Program(
            [decay, "file"],
            lambda call: np.loadtxt(call.folder / "output.txt"),
            templates={"input.txt": template},
            folder=calls,
        ),
    ]
    for program in 2 * programs:  # the program appends, so a shared folder would show
        np.testing.assert_allclose(program(POINT), SHAPE / 3, rtol=1e-15)
    assert not list(calls.iterdir())


def test_arguments_stay_text_and_arrays_are_spread(decay):
    words = ["$HOME; echo *", "{{x}}", "--second={{x[1]}}", "all={{x}}"]
    program = mc.Program([decay, "echo", *words], lambda call: call.stdout.splitlines())
    assert program(np.array([1.5, -2])) == [
        words[0],
        "1.5",
        "-2.0",
        "--second=-2.0",
        "all=1.5 -2.0",
    ]


def test_a_noisy_program_gets_a_fresh_seed(decay):
    program = mc.Program([decay, "echo", "{{seed}}"])
    assert len(mc.BlackBox(program, noisy=True)(torch.zeros(3, 1)).unique()) == 3
    with pytest.raises(KeyError, match="needs noisy=True"):
        mc.BlackBox(program)(torch.zeros(1, 1))


def test_a_failure_keeps_its_stderr_and_its_folder(decay, tmp_path):
    program = mc.Program([decay, "args", 1, "{{x}}"], folder=tmp_path)
    with pytest.raises(subprocess.CalledProcessError, match="rate is negative") as caught:
        mc.BlackBox(program, executor=1)(-torch.ones(1, 1))
    assert caught.value.returncode == 3
    assert b"negative" in next(tmp_path.glob("*/torchmc.stderr")).read_bytes()
    target = mc.BlackBox(program, reject_on=subprocess.CalledProcessError)
    assert target(-torch.ones(1, 1)) == -math.inf
    assert "rate is negative" in target.archive.to_pandas()["message"][0]


def test_a_program_killed_from_outside_is_lost_and_tried_again_but_a_crash_is_a_failure(
    decay, tmp_path
):
    program = mc.Program([decay, "signal", "{{x:.0f}}"])
    points = torch.tensor([[signal.SIGKILL], [signal.SIGTERM], [signal.SIGFPE]]).double()
    for _ in range(2):
        mc.BlackBox(program, reject_on=subprocess.CalledProcessError, archive=tmp_path)(points)
    table = mc.Archive(tmp_path).to_pandas()
    assert table["status"].tolist() == ["died", "died", "failed", "died", "died"]
    assert table["message"].str.contains("last words").all()


def test_numbers_as_fortran_prints_them(decay):
    program = mc.Program(
        [decay, "echo", "{{x}}", "-1.5D+03", " 2.5d-1", "0.1-299", "3E-100", "NaN"]
    )
    np.testing.assert_array_equal(program(-100), [-100, -1500, 0.25, 1e-300, 3e-100, math.nan])
    with pytest.raises(ValueError, match=r"more than numbers.*'1,5'.*pass `read`"):
        mc.Program([decay, "echo", "{{x}},5"])(1)


@pytest.mark.parametrize("pool", [nullcontext, lambda: ThreadPoolExecutor(1)])
def test_a_timeout_ends_the_whole_process_group(decay, pool, tmp_path):
    program = mc.Program([decay, "hang", tmp_path / "ids", "{{x}}"])
    with pool() as executor:
        target = mc.BlackBox(lambda x: program(x), executor=executor, timeout=1)
        assert target(torch.ones(1, 1)) == -math.inf
    assert all(is_gone(int(pid)) for pid in (tmp_path / "ids").read_text().split())
    [row] = target.archive.to_pandas().itertuples()
    assert row.status == "timeout" and "iteration 1" in row.message


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a closed pipe")
def test_workers_and_programs_do_not_outlive_a_killed_run(decay, tmp_path):
    ids = tmp_path / "ids"
    program = mc.Program([decay, "hang", ids, "{{x}}"], folder=tmp_path)
    run = get_context("fork").Process(
        target=lambda: mc.BlackBox(program, executor=2)(torch.ones(1, 1))
    )
    run.start()
    assert eventually(lambda: ids.exists() and ids.read_text())
    os.kill(run.pid, signal.SIGKILL)
    run.join()
    assert all(is_gone(int(pid)) for pid in ids.read_text().split())


def test_bad_programs_are_refused_before_any_call(decay):
    for arguments, options, message in [
        ([f"{decay} {{{{x}}}}"], {}, "no shell"),
        ([["./absent", "{{x}}"]], {}, "no executable file"),
        ([[decay, "{x}"]], {}, "No parameter would reach"),
        ([[decay]], {"templates": {"../input": __file__}}, "outside the call's folder"),
    ]:
        with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
            mc.Program(*arguments, **options)


@pytest.fixture(scope="module")
def url():
    """The address of umbridge's own server, with the models of `um_server`."""
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        script, number = Path(__file__).with_name("um_server.py"), listener.fileno()
        with subprocess.Popen([sys.executable, script, str(number)], pass_fds=[number]) as server:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
            listener.close()
            yield address
            server.kill()


def test_a_um_bridge_models_posterior_is_right(url):
    with ThreadPoolExecutor(2) as pool:
        assert_conjugate(mc.UMBridge(url, config={"rate": 0.7}), pool)


def test_um_bridge_inputs_outputs_and_failures(url):
    echo = mc.UMBridge(url, "echo")
    outputs = echo({"b": np.float64(1), "a": np.array([2.0, 3.0])})
    assert {name: part.tolist() for name, part in outputs.items()} == {"0": [1, 2], "1": [3]}
    with pytest.raises(ValueError, match=r"sizes \[2, 1\], but the parameters have 2"):
        echo(np.ones(2))
    outputs = mc.UMBridge(url, config={"rate": "-inf"})(-np.ones(1))
    np.testing.assert_equal(outputs, [math.nan] + [-math.inf] * 3)


def test_a_um_bridge_servers_faults_are_named(url):
    with pytest.raises(Exception, match="absent not supported"):
        mc.UMBridge(url, "absent")
    with pytest.raises(RuntimeError, match=r"(?s)model 'forward' failed.*500.*Raised at x="):
        mc.BlackBox(mc.UMBridge(url))(torch.ones(1, 1))  # it is given no rate
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="No UM-Bridge server answers"):
            mc.UMBridge(f"http://127.0.0.1:{deaf.getsockname()[1]}")


def test_a_missing_client_names_its_install_command(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "umbridge", None)
    with pytest.raises(ImportError, match="pip install umbridge"):
        mc.UMBridge(url)
