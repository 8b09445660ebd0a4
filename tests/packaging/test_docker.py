"""What can be checked of the images and their examples without a container engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lmcache_ascend.config import load_settings

ROOT = Path(__file__).parents[2]


def tool(name, *arguments):
    program = Path(sys.executable).with_name(name)
    result = subprocess.run([program, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_dockerfile_passes_hadolint():
    assert tool("hadolint", "--failure-threshold", "style", "docker/Dockerfile") == ""


@pytest.mark.slow
def test_the_scripts_pass_shellcheck():
    files = [
        f for folder in ("scripts", "docker") for f in (ROOT / folder).iterdir() if f.is_file()
    ]
    scripts = [file for file in files if file.read_text().startswith("#!/usr/bin/env bash")]
    assert len(scripts) >= 4
    assert tool("shellcheck", *scripts) == ""


@pytest.mark.slow
def test_the_manifests_match_the_kubernetes_schemas():
    output = tool("kubernetes-validate", "--strict", "docker/kubernetes.yaml")
    assert output.count("passed for resource") == 4


def test_the_bake_file_sets_every_argument_of_the_dockerfile():
    bake = (ROOT / "docker/docker-bake.hcl").read_text().partition("args = {")[2]
    declared = re.findall(r"^ARG (\w+)", (ROOT / "docker/Dockerfile").read_text(), re.M)
    assert sorted(re.findall(r"^ +(\w+) +=", bake, re.M)) == sorted(declared)


def test_every_file_names_the_tested_release():
    release = re.search("vllm-ascend==(.*)", (ROOT / "requirements/engine.txt").read_text())[1]
    for file in (ROOT / "docker").iterdir():
        assert set(re.findall(r"0\.\d\d\.\d\w*", file.read_text())) == {release}, file


def test_the_examples_use_real_settings_and_the_connector():
    engine = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]["vllm"]
    environ = {name: re.sub(r"\${.*}", "pw", text) for name, text in engine["environment"].items()}
    shared, *workloads, _ = yaml.safe_load_all((ROOT / "docker/kubernetes.yaml").read_text())
    store, server = (each["spec"]["template"]["spec"]["containers"][0] for each in workloads)
    # An engine's KV goes only to the tiers that it names, so both must have the same settings.
    assert store["envFrom"] == server["envFrom"] and "env" not in store | server
    for variables in (environ, shared["data"]):
        settings = load_settings({}, variables)
        assert (len(settings.sources), settings.notes) == (len(variables), ())
    for command in (engine["command"], server["args"]):
        module = json.loads(command[-1])["kv_connector_module_path"]
        assert (ROOT / f"{module.replace('.', '/')}.py").is_file()


def test_the_stores_probes_and_annotations_name_the_port_that_it_serves():
    _, daemon_set, *_ = yaml.safe_load_all((ROOT / "docker/kubernetes.yaml").read_text())
    pod = daemon_set["spec"]["template"]
    (store,) = pod["spec"]["containers"]
    (port,) = store["ports"]
    number = pod["metadata"]["annotations"]["prometheus.io/port"]
    assert f"--metrics-port={number}" in store["args"] and port["containerPort"] == int(number)
    for probe in "startupProbe", "livenessProbe":
        assert store[probe]["httpGet"] == {"path": "/health", "port": port["name"]}


def test_the_run_example_passes_devices_and_keeps_passwords_off_its_command_line(tmp_path):
    (docker := tmp_path / "docker").write_text('#!/bin/sh\necho "$@"\n')
    docker.chmod(0o755)
    environ = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "DEVICES": "2 3",
        "LMCACHE_REMOTE_URL": "redis://:hunter2@host",
    }
    line = subprocess.check_output([ROOT / "docker/run"], env=environ, text=True)
    assert re.findall(r"/dev/davinci(\d)", line) == ["2", "3"]
    assert "--env LMCACHE_REMOTE_URL lmcache-ascend:" in line
    assert line.endswith(" lmcache-ascend doctor\n")
