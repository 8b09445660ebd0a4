"""The sdist, the wheel and the install scripts, for real. The wheelhouse is a download of 50 MB."""

import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
# Stand-ins for an image's packages, at versions that LMCache's own requirements would replace.
BASE = {
    "torch": "2.5.1",
    "torch_npu": "2.5.1.post1",
    "vllm": "0.9.2",
    "numpy": "2.3.0",
    "transformers": "4.52.4",
    "protobuf": "4.25.0",
    "opentelemetry_api": "1.46.0",
    "requests": "2.26.0",
}
# Like the real one from pip, it is a script that imports from the environment.
CMAKE = """#!{python}
import pathlib, sys
import only_in_the_base
if sys.argv[1] == "--build":
    (lib := pathlib.Path(sys.argv[2], "lib")).mkdir(parents=True)
    for name in ("launcher", "kernel"):
        (lib / f"liblmcache_ascend_{{name}}.so").write_text(sys.argv[0])
"""


def run(*command, check=True, cwd="/", **variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHONPATH", "LMCACHE_", "ASCEND_", "SOC_VERSION"))
    }
    environment = inherited | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The unpacked sdist, so that what follows shows it to be whole."""
    folder = tmp_path_factory.mktemp("source")
    leave = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.whl", "*.egg-info")
    shutil.copytree(ROOT, folder / "checkout", ignore=leave)
    run(sys.executable, "-m", "build", "--sdist", "-n", "-o", folder, folder / "checkout")
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "sdist")
    return next((folder / "sdist").iterdir())


@pytest.fixture(scope="module")
def wheelhouse(source):
    run(source / "scripts/wheelhouse", platform.machine(), PYTHON_VERSION, PYTHON=sys.executable)
    return source / "wheelhouse"


class Image:
    """A clean environment with an image's packages, an old LMCache and the community plugin."""

    def __init__(self, folder):
        run(sys.executable, "-m", "venv", folder)
        self.bin = folder / "bin"
        self.site = folder / f"lib/python{PYTHON_VERSION}/site-packages"
        for name, version in (BASE | {"lmcache": "0.4.4", "lmcache_ascend": "0.4.4"}).items():
            (info := self.site / f"{name}-{version}.dist-info").mkdir()
            fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            (info / "METADATA").write_text(fields)
            (self.site / name).mkdir()
            (self.site / name / "_build_info.py").touch()
            files = [f"{info.name}/METADATA", f"{info.name}/RECORD", f"{name}/_build_info.py"]
            (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
        (self.site / "only_in_the_base.py").touch()

    def packages(self):
        found = metadata.distributions(path=[str(self.site)])
        return {canonicalize_name(each.name): each.version for each in found}

    def doctor(self, **variables):
        result = run(self.bin / "lmcache-ascend", "doctor", "--json", check=False, **variables)
        return result.returncode, json.loads(result.stdout)["findings"]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


def test_the_wheel_carries_the_kernel_sources_and_the_fake_npu(source, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "-n", "-o", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    for folder, inside in [("lmcache_ascend", ""), ("kernels", "lmcache_ascend/")]:
        files = [f for f in (ROOT / folder).rglob("*") if f.is_file()]
        sources = [f for f in files if not {"__pycache__", "lib"} & {*f.relative_to(ROOT).parts}]
        assert {f"{inside}{file.relative_to(ROOT)}" for file in sources} - shipped == set()
    assert "lmcache_ascend/requirements/engine.txt" in shipped
    assert "lmcache_ascend/testing/site/torch_npu/__init__.py" in shipped


def test_installing_offline_changes_no_package_of_the_base(source, wheelhouse, image, tmp_path):
    before = image.packages()
    (cann := tmp_path / "cann").mkdir()  # empty, so that the kernel's build fails
    variables = {"PYTHON": image.bin / "python", "WHEELHOUSE": wheelhouse}
    output = run(source / "scripts/install", ASCEND_HOME_PATH=cann, **variables).stdout

    after = image.packages()
    assert {name for name in before if after[name] != before[name]} == {"lmcache", "lmcache-ascend"}
    assert {"valkey-glide-sync", "awscrt", "xxhash"} <= after.keys()
    assert not [name for name in after if name.startswith(("nvidia", "cuda", "cupy", "cufile"))]
    assert not (image.site / "lmcache_ascend/_build_info.py").exists()
    assert "Installed without the kernel" in output
    assert "cmake" in (image.site / "lmcache_ascend/npu/lib/failure.txt").read_text()

    # Its torch, torch_npu and vLLM are empty shells, which the doctor has to survive.
    status, findings = image.doctor(LMCACHE_ASCEND_STORE_DIR=tmp_path)
    problems = {each["name"]: each["cure"] for each in findings if each["level"] == "problem"}
    assert status == 1
    assert problems.keys() == {"vllm-ascend", "connector", "chip", "storage manager"}
    assert all(problems.values())


def test_installing_beside_cann_builds_the_kernel(source, wheelhouse, image, tmp_path):
    (cmake := tmp_path / "cmake").write_text(CMAKE.format(python=image.bin / "python"))
    cmake.chmod(0o755)
    output = run(
        source / "scripts/install",
        PYTHON=image.bin / "python",
        WHEELHOUSE=wheelhouse,
        EXTRAS="",
        ASCEND_HOME_PATH=tmp_path,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
    ).stdout
    assert "Installed, with the kernel." in output
    built = {file.name for file in (image.site / "lmcache_ascend/npu/lib").iterdir()}
    assert built == {"liblmcache_ascend_kernel.so", "liblmcache_ascend_launcher.so"}
    wheel = next(image.site.glob("lmcache_ascend-*.dist-info/WHEEL")).read_text()
    assert platform.machine() in wheel


def with_dependencies(names):
    found, todo = set(), [*names]
    while todo:
        if (name := canonicalize_name(todo.pop())) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            todo += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return found


def test_the_store_needs_only_what_is_declared_and_what_every_engine_has():
    allowed = with_dependencies(["lmcache-ascend", "torch", "numba"]) | {"lmcache"}
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners))
        and module not in sys.stdlib_module_names
    ]
    assert {"transformers", "grpc", "zmq"} <= set(hidden)
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden}));"
        "import lmcache_ascend.store.process.service, lmcache_ascend.store.process.server;"
        "import lmcache_ascend.store.tiers.remote.adapter;"
        "print('started', flush=True); import os; os._exit(0)"
    )
    assert "started" in run(sys.executable, "-c", code, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout
