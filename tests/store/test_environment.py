import os
from unittest import mock

from lmcache_ascend.store.process.environment import prepare_for_lmcache


def test_usage_reports_and_the_npu_are_off_whatever_the_engine_had():
    inherited = {"LMCACHE_TRACK_USAGE": "true", "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    with mock.patch.dict(os.environ, inherited):
        prepare_for_lmcache()
        assert [os.environ[name] for name in inherited] == ["false", "0"]
