"""Taking a run to its end: seed, checkpoints, progress bar and warnings."""

import warnings
from typing import Any

from tqdm import tqdm

from torchmc._results.particles import Particles
from torchmc._results.warning import SamplingWarning
from torchmc._rng import check_seed, get_rng_state, seeded, set_rng_state
from torchmc._smc.moves import user_kernel
from torchmc._smc.run import Run
from torchmc._storage.checkpoint import Checkpoint
from torchmc._storage.identity import check_same_prior, check_same_run, identify, prior_fingerprint
from torchmc._storage.interrupts import saving_on_error
from torchmc._targets.target import note_batching

_BAR = "{desc} {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"


def drive(run: Run, file: Checkpoint | None, *, seed: int | None, progress: bool) -> Particles:
    """Finish `run`. Whatever stops it, its particles and its checkpoint are kept."""
    space, noisy = run.density.space, run.density.traits.noisy
    kernel = user_kernel(run.population.kernel)
    identity = {**run.options(), **identify(space, kernel, noisy=noisy)}
    if seed is not None:
        identity["seed"] = check_seed(seed)
    resuming = file is not None and file.saved is not None
    keeper = _Keeper(run, identity, file)
    # The saved streams replace the seeded ones; the caller's are to be left alone either way.
    with seeded(0 if resuming else seed, space.device):
        if resuming:
            keeper.resume()
        try:
            with saving_on_error(file, keeper.rewind_and_save):
                _step_to_end(run, keeper, progress)
                particles = Particles(keeper.save(), user_kernel(run.population.kernel))
        except BaseException as error:
            vars(error)["particles"] = partial = keeper.rewound_particles()
            if partial is None:
                note_batching(run.density.target, error)
            else:
                error.add_note(
                    f"The particles at {run.place()} are in this exception's attribute "
                    "`particles` (at a prompt: sys.last_value.particles)."
                )
            raise
    for message in particles.warnings:
        warnings.warn(message, SamplingWarning, stacklevel=3)
    return particles


def _step_to_end(run: Run, keeper: "_Keeper", progress: bool) -> None:
    with tqdm(
        total=1.0, bar_format=_BAR, disable=not progress, dynamic_ncols=True, miniters=0
    ) as bar:
        while not run.finished:
            run.step()
            keeper.mark()
            if keeper.file is not None and keeper.file.is_due():
                keeper.save()
            if progress:
                count = run.density.tally.num_evaluations
                bar.set_description_str(run.place(), refresh=False)
                bar.set_postfix_str(f"{count:,} evaluations", refresh=False)
                bar.update(max(0.0, (1.0 if run.finished else 0.99 * run.share_done()) - bar.n))


class _Keeper:
    """Holds a copy of the run after its last whole step, as an exception strikes mid-step."""

    def __init__(self, run: Run, identity: dict[str, Any], file: Checkpoint | None) -> None:
        self.run, self.space, self.file = run, run.density.space, file
        self.origin: dict[str, Any] = {"identity": identity}
        self.marked: dict[str, Any] | None = None

    def mark(self) -> None:
        if "prior" not in self.origin:
            state = self.run.state
            assert state is not None
            point = state.position[state.log_prior.argmax()][None]
            self.origin.update(point=point, prior=prior_fingerprint(self.space, point))
        self.marked = {**self.origin, **self.run.copy(), "rng": get_rng_state(self.space.device)}

    def resume(self) -> None:
        assert self.file is not None and self.file.saved is not None
        path, saved = self.file.path, self.file.saved["resume"]
        check_same_run(path, saved["identity"], self.origin["identity"])
        check_same_prior(path, saved["prior"], self.space, saved["point"])
        self.origin = {key: saved[key] for key in ("identity", "point", "prior")}
        self.run.restore(saved)
        self.run.check_resumed(path)
        set_rng_state(saved["rng"], self.space.device)
        self.mark()

    def save(self) -> dict[str, Any]:
        """Return the contents of the run's file, and write them if it has one."""
        contents = {"result": self.run.result(), "resume": self.marked}
        if self.file is not None:
            self.file.write(contents)
        return contents

    def rewind_and_save(self) -> None:
        if self.marked is None:
            raise RuntimeError("no step had finished")
        self.run.restore(self.marked)
        self.save()

    def rewound_particles(self) -> Particles | None:
        if self.marked is None:
            return None
        self.run.restore(self.marked)
        contents = {"result": self.run.result(), "resume": self.marked}
        return Particles(contents, user_kernel(self.run.population.kernel))
