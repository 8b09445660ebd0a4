"""Runs the release tests against each release of vllm-ascend and its vLLM.

    scripts/test_releases.py [RELEASE ...] [-- PYTEST_ARGUMENTS]

Each older release goes into .venv-releases/RELEASE, a folder that is put before .venv on the import
path. So only what differs is installed, and all share one torch and one LMCache.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from lmcache_ascend.cli.prepare import uv_environment

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "requirements" / "releases"
FOLDERS = ROOT / ".venv-releases"
TESTS = ["tests/releases", "tests/layouts", "tests/older_engines"]
WITH_OLD_CANN = ("0.9.2rc1", "0.11.0")  # their images cannot pin shared memory, so copies bounce


def install(name: str, *options: str, **environ: str) -> Path:
    """Does nothing while the list of requirements stays the same."""
    wanted, folder = REQUIREMENTS / f"{name}.txt", FOLDERS / name
    done = folder / wanted.name
    if not (done.is_file() and done.read_bytes() == wanted.read_bytes()):
        shutil.rmtree(folder, ignore_errors=True)
        command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", *options]
        command += ["--python", sys.executable, "--target", str(folder), "-r", str(wanted)]
        subprocess.run(command, env=uv_environment() | environ, check=True)
        shutil.copy(wanted, done)
    return folder


def install_release(release: str) -> Path:
    """Builds vLLM as Ascend's images do, without device code: a fifth of the wheel's size."""
    without_rust = [
        entry for entry in os.get_exec_path() if shutil.which("cargo", path=entry) is None
    ]
    return install(
        release,
        "--no-build-isolation",
        "--no-binary=vllm",
        PATH=os.pathsep.join(without_rust),
        PYTHONPATH=str(install("build")),
        VLLM_TARGET_DEVICE="empty",
        SOC_VERSION="ascend910b1",
        COMPILE_CUSTOM_KERNELS="0",
    )


def test(release: str, folder: Path | None, arguments: list[str], capture: bool) -> bool:
    # A package in .venv may announce a pytest plugin that the release's version of it lacks.
    environ = os.environ | {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if folder is not None:
        environ["PYTHONPATH"] = os.pathsep.join([str(folder), str(ROOT)])
    if release in WITH_OLD_CANN:
        environ.setdefault("FAKE_NPU_SWITCHES", "old_runtime=1")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["-p", "pytest_timeout", "--disable-warnings"]
    names_tests = any((ROOT / argument.partition("::")[0]).exists() for argument in arguments)
    start = time.monotonic()
    result = subprocess.run(
        [*command, *([] if names_tests else TESTS), *arguments],
        cwd=ROOT,
        env=environ,
        text=True,
        stdout=subprocess.PIPE if capture else None,
        stderr=subprocess.STDOUT,
    )
    verdict = "FAILED" if result.returncode else "passed"
    seconds = time.monotonic() - start
    print(f"{result.stdout or ''}vllm-ascend {release} {verdict} in {seconds:.0f} s\n", flush=True)
    return not result.returncode


def main(argv: list[str]) -> int:
    current = metadata.version("vllm-ascend")
    older = [path.stem for path in REQUIREMENTS.glob("[0-9]*.txt")]
    known = [*sorted(older, key=lambda name: int(name.split(".")[1])), current]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("releases", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--older", action="store_true", help=f"by default, leave out {current}")
    parser.add_argument("--jobs", type=int, default=min(4, len(os.sched_getaffinity(0))))
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:split])
    if unknown := [release for release in options.releases if release not in known]:
        parser.error(f"{', '.join(unknown)}: the releases are {', '.join(known)}")
    releases = options.releases or (known[:-1] if options.older else known)
    jobs = max(1, min(options.jobs, len(releases)))

    with ThreadPoolExecutor(jobs) as pool:
        runs = {}
        for release in releases:
            folder = None if release == current else install_release(release)
            runs[release] = pool.submit(test, release, folder, argv[split + 1 :], jobs > 1)
    failed = [release for release, run in runs.items() if not run.result()]
    print(f"Failed on {', '.join(failed)}." if failed else f"Passed on {', '.join(releases)}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
