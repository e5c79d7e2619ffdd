"""Imports run one way, and heavy libraries load only when they are needed."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    "_core _priors _spaces",
    "_evaluations _storage _targets diagnostics surrogates toys",
    "_engine _learn",
    "_kernels _results",
    "_analysis _diagnosis _run",
    "_infer _integration _mcmc _smc optimize",
    "_pyro _report demo gp plot",
    "__main__ _command _public bridges",
]
LAYER_OF = {part: rank for rank, parts in enumerate(LAYERS) for part in parts.split()}
# Rooms that keep to less than their layer allows, and what they use besides layer 0.
NARROW = {"_storage": set(), "surrogates": set(), "_evaluations": {"_storage"}}
ONLY_IMPORTER = {"pyro": "_pyro", "gpytorch": "gp", "matplotlib": "plot"}
ONLY_IMPORTER |= dict.fromkeys(["bilby", "cobaya", "pypesto", "petab", "roadrunner"], "bridges")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "torchmc":
            yield from (f"torchmc.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


IMPORTS = {name_of(path): set(imports_of(path)) for path in (ROOT / "torchmc").rglob("*.py")}
del IMPORTS["torchmc"]


def test_no_module_imports_from_a_later_layer():
    backwards = [
        (module, other)
        for module, others in IMPORTS.items()
        for other in others
        if other.startswith("torchmc.")
        and LAYER_OF[other.split(".")[1]] > LAYER_OF[module.split(".")[1]]
    ]
    assert backwards == []


def test_narrow_rooms_use_only_what_they_may():
    for module, others in IMPORTS.items():
        if (room := module.split(".")[1]) in NARROW:
            used = {other.split(".")[1] for other in others if other.startswith("torchmc.")}
            assert {part for part in used if LAYER_OF[part]} <= NARROW[room] | {room}, module


def test_the_guide_puts_each_room_in_its_layer():
    rows = re.findall(r"^\| (\d) \|(.*?)\|", (ROOT / "docs/contributing.md").read_text(), re.M)
    shown = {room: int(rank) for rank, cell in rows if int(rank) for room in cell.split("`")[1::2]}
    assert shown == {room: rank for room, rank in LAYER_OF.items() if rank}


def test_parts_import_each_other_in_no_cycle():
    parts = {part: set() for part in LAYER_OF}
    for module, others in IMPORTS.items():
        part = module.split(".")[1]
        parts[part] |= {o.split(".")[1] for o in others if o.startswith("torchmc.")} - {part}
    assert set(graphlib.TopologicalSorter(parts).static_order()) == set(parts)
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(IMPORTS)


def test_each_heavy_library_has_one_importer():
    for module, others in IMPORTS.items():
        for library in {other.split(".")[0] for other in others} & set(ONLY_IMPORTER):
            assert module.split(".")[1] == ONLY_IMPORTER[library], (module, library)


def test_one_module_factorises_matrices():
    direct = re.compile(r"torch\.linalg\.cholesky|cholesky_ex")
    users = [path for path in (ROOT / "torchmc").rglob("*.py") if direct.search(path.read_text())]
    assert [name_of(path) for path in users] == ["torchmc._core.linalg"]


def test_importing_loads_no_heavy_library_and_changes_no_setting():
    heavy = {*ONLY_IMPORTER, "scipy.optimize", "scipy.special", "scipy.stats"}
    program = (
        "import sys, torch\n"
        "read = lambda: (torch.get_default_dtype(), torch.get_num_threads())\n"
        "before = read()\n"
        "import torchmc; torchmc.infer\n"
        f"print(read() == before, sorted(set(sys.modules) & {heavy}))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "True []", done.stderr
