"""The probe of vLLM: whether the connector imports, and whether this release is tested."""

from collections.abc import Iterator

from lmcache_ascend.cli.doctor import lmcache_stack, model
from lmcache_ascend.cli.doctor.findings import Finding, describe, info, problem, warning
from lmcache_ascend.cli.doctor.options import Options
from lmcache_ascend.cli.doctor.packages import NO_ENGINE
from lmcache_ascend.config import Settings

CURE = f"See whether `python -c 'import vllm'` works. {NO_ENGINE}"


def check(settings: Settings, options: Options) -> Iterator[Finding]:
    try:
        from lmcache_ascend.integration.vllm import lmcache_ascend_connector_v1
        from lmcache_ascend.integration.vllm.compat import releases
    except Exception as error:
        yield problem("connector", f"it does not import: {describe(error)}", NO_ENGINE)
        return
    import vllm

    yield info("connector", f"{lmcache_ascend_connector_v1.__name__} imports")
    if "kv_connector" in options.transfer_config:
        yield from model.check_transfer_config(options.transfer_config)
        yield from lmcache_stack.check(options.transfer_config)
    release = releases.installed_release()
    if not release.calls_worker_hooks:
        cure = f"Launch with --worker-cls {releases.WORKER_0_9_2}. The log says if more is needed."
        yield warning("release", f"{release.version} calls no connector by itself", cure)
    elif vllm.__version__.startswith(release.version):
        yield info("release", f"{release.version} is tested")
    else:
        tested = ", ".join(row.version for row in releases.RELEASES)
        detail = f"{vllm.__version__} is untested, and is treated as {release.version}"
        yield warning("release", detail, f"If it misbehaves, use one of {tested}.")
