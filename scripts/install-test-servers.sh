#!/usr/bin/env bash
# Installs the servers that the remote tiers' tests start, under .venv/servers and without root:
# Valkey and SeaweedFS (S3) from conda-forge, and Mooncake from its makers' CPU wheel.
# Also installs conda-forge's Python, which lacks some of Linux's calls, to test the package on,
# and promtool, to test the alert rules with.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/.venv/servers
packages=(valkey-server seaweedfs rdma-core)
mooncake="mooncake-transfer-engine-non-cuda==0.3.13.post1"
dynamo="ai-dynamo-runtime==1.6.1"  # a router's index, to test KV events with
# It imports the environment's packages, so it has their minor version. The first release of that
# version was built against the oldest headers, and so lacks the most.
python=$(.venv/bin/python -c 'import sys; print("python==%d.%d.0" % sys.version_info[:2])')
wanted="${packages[*]} $mooncake $dynamo $python promtool"
if [[ -f $prefix/installed && $(<"$prefix/installed") == "$wanted" ]]; then
    exit
fi

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Without micromamba, mamba or conda, the remote tiers are tested only against servers" \
        "on the PATH (valkey-server or redis-server, weed, mooncake_master), and nothing is" \
        "tested on conda-forge's Python." >&2
    exit
fi

echo "Installing the test servers into $prefix"
rm -rf "$prefix"
create=("$conda" create --quiet --yes --override-channels --channel conda-forge)
"${create[@]}" --prefix "$prefix" "${packages[@]}" >/dev/null
# Apart from the servers, which would otherwise have to make do with its old libraries.
"${create[@]}" --prefix "$prefix/conda-python" "$python" >/dev/null

# Apart from the environment, since vLLM behaves differently where it can import Mooncake.
.venv/bin/uv pip install --quiet --python .venv --no-deps --target "$prefix/python" "$mooncake"
chmod +x "$prefix/python/mooncake/mooncake_master"
# Mooncake links the RDMA library even for TCP. Only this much of conda's goes on its library path.
mkdir "$prefix/rdma"
cp --dereference "$prefix"/lib/lib{ibverbs.so.1,mlx5.so.1,nl-3.so.200,nl-route-3.so.200} "$prefix/rdma"

scripts/install-promtool.sh "$prefix/bin"
.venv/bin/uv pip install --quiet --python .venv --no-deps --target "$prefix/dynamo" "$dynamo"

echo "$wanted" >"$prefix/installed"
