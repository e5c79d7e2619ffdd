"""Batch jobs that the tests run in processes of their own, and kill."""

import functools
import os
import signal

import torch
from runs.models import KERNELS, Counted, counted, gaussian, quietly, run

import torchmc as mc


def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def sample_job(name, path=None, *, kill_at=None, number=signal.SIGKILL, every=0):
    target = counted(name, fail_at=kill_at, failure=functools.partial(kill, number))
    sizes = {"num_chains": 4, "num_warmup": 100, "num_samples": 10}
    saving = {"checkpoint": path, "checkpoint_every": every, "resume": bool(path)}
    return run(target, KERNELS[name](), **sizes, **saving), target


def smc_job(name, path=None, *, kill_at=None, number=signal.SIGKILL, every=0):
    target = Counted(noisy=True, fail_at=kill_at, failure=functools.partial(kill, number))
    kernel = None if name is None else KERNELS[name]()
    saving = {"checkpoint": path, "checkpoint_every": every, "resume": bool(path)}
    return quietly(mc.smc, target, kernel, num_particles=100, **saving), target


def wide_job(path=None, *, kill_in=None):
    """Large enough for a journal. It dies halfway through a write to the file named `kill_in`."""
    fsync, writes = os.fsync, []

    def tearing(descriptor):
        if kill_in.exists() and os.path.samestat(os.fstat(descriptor), kill_in.stat()):
            writes.append(None)
            if len(writes) == (3 if kill_in.suffix == ".draws" else 25):
                os.ftruncate(descriptor, kill_in.stat().st_size - 1000)
                kill()
        fsync(descriptor)

    if kill_in is not None:
        os.fsync = tearing
    sizes = {"num_chains": 8, "num_warmup": 0, "num_samples": 40}
    saving = {"checkpoint": path, "checkpoint_every": 0, "resume": bool(path)}
    return run(gaussian, mc.RandomWalk(), init=[1.0] * 100, **sizes, **saving)


def orphaning_job(path, release):
    """It forks a worker in mid-run and is killed. The worker lives until `release` is set."""

    def fork_and_die():
        if os.fork() == 0:
            release.wait(60)
            os._exit(0)
        kill()

    target = Counted(fail_at=5, failure=fork_and_die)
    run(target, mc.RandomWalk(), num_warmup=10, num_samples=10, checkpoint=path)


def main(job, args, options):
    torch.set_num_threads(1)
    job(*args, **options)
