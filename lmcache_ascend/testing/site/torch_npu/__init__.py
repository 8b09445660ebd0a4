"""The fake torch_npu. With its folder on the path, `import torch` loads it like the real one."""

__version__ = "2.13.0"
IS_FAKE = True


def _autoload() -> None:
    """Called by `import torch`. The import below may cause that, so this is defined first."""


from lmcache_ascend.testing.fake.install import install as _install  # noqa: E402

_install()
