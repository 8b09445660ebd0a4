"""The alert rules and the dashboard's queries, under Prometheus's own `promtool`."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from lmcache_ascend.testing.remotes import find_program

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
RULES = EXAMPLES / "prometheus-alerts.yaml"
STORE, ENGINE = "lmcache_ascend_store_", "vllm:lmcache_ascend_"

# Two hours of a host that is well, with a sample each minute, in promtool's notation.
WELL = {
    "up{}": "1x120",
    STORE + "healthy{}": "1x120",
    STORE + "uptime_seconds{}": "0+60x120",
    STORE + 'tier_healthy{tier="disk"}': "1x120",
    STORE + 'tier_too_slow{tier="disk"}': "0x120",
    STORE + 'tier_unwritten_objects_total{tier="disk"}': "0+5x120",
    STORE + "saved_objects_total{}": "0+100x120",
    STORE + "damaged_objects_total{}": "0 1x119",
    STORE + "pins_cut_short_total{}": "0 1x119",
    STORE + 'estimated_hit_ratio{tier="disk",factor="1"}': "0.5x120",
    STORE + 'estimated_hit_ratio{tier="disk",factor="2"}': "0.54x120",
    ENGINE + 'store_up{engine="0"}': "1x120",
    ENGINE + 'load_errors_total{engine="0"}': "0 1x119",
    'vllm:prompt_tokens_total{engine="0"}': "0+1000x120",
}
LATE_ZERO, LATE_ONE = "1x100 0x19", "0x100 1x19"
# What differs from that, and the one alert that fires at the end.
CASES = {
    "well": ({}, None),
    "stuck": ({STORE + "healthy{}": LATE_ZERO}, "StoreDown"),
    "dead": ({STORE + "healthy{}": "1x100 stale", "up{}": LATE_ZERO}, "StoreDown"),
    "starting": ({STORE + "healthy{}": "1x117 0x2"}, None),
    "another target is down": ({'up{job="other"}': "0x120"}, None),
    "one restart": ({STORE + "uptime_seconds{}": "0+60x100 0+60x19"}, None),
    "restarts": ({STORE + "uptime_seconds{}": "0+60x90 " + "0+60x9 " * 3}, "StoreRestarting"),
    "tier down": ({STORE + 'tier_healthy{tier="disk"}': LATE_ZERO}, "TierDown"),
    "behind": ({STORE + 'tier_unwritten_objects_total{tier="disk"}': "0+20x120"}, "TierBehind"),
    "slow": ({STORE + 'tier_too_slow{tier="disk"}': "1x120"}, "TierTooSlow"),
    "damage": ({STORE + "damaged_objects_total{}": LATE_ONE}, "DamagedObjects"),
    "pins": ({STORE + "pins_cut_short_total{}": LATE_ONE}, "PinsCutShort"),
    "small": ({STORE + 'estimated_hit_ratio{tier="disk",factor="2"}': "0.6x120"}, "TooSmall"),
    "no store": ({ENGINE + 'store_up{engine="0"}': LATE_ZERO}, "EngineNotCaching"),
    "idle since it had no store": (
        {ENGINE + 'store_up{engine="0"}': "0x120", 'vllm:prompt_tokens_total{engine="0"}': "9x120"},
        None,
    ),
    "load errors": ({ENGINE + 'load_errors_total{engine="0"}': LATE_ONE}, "LoadErrors"),
}


def promtool(folder, *arguments, document):
    (file := folder / "input.yaml").write_text(yaml.safe_dump(document))
    command = [find_program("promtool"), *arguments, file]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def unit_test(name, changes, alert):
    firing = [{"labels": f'{{alertname="LMCacheAscend{alert}"}}', "value": 1}] if alert else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "name": name,
        "interval": "1m",
        "input_series": [
            {"series": series.replace("{", '{instance="host",'), "values": values}
            for series, values in (WELL | changes).items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "2h", "exp_samples": firing}],
    }


def test_each_alert_fires_for_its_own_trouble_and_for_nothing_else(tmp_path):
    groups = yaml.safe_load(RULES.read_text())["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"]}
    assert alerts == {f"LMCacheAscend{alert}" for _, alert in CASES.values() if alert}
    tests = [unit_test(name, *case) for name, case in CASES.items()]
    promtool(tmp_path, "test", "rules", document={"rule_files": [str(RULES)], "tests": tests})


def test_the_dashboards_queries_parse_and_none_adds_a_stores_count_to_an_engines(tmp_path):
    panels = json.loads((EXAMPLES / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert not [q for q in queries if ENGINE in q and STORE in q.replace(ENGINE, "")]
    rules = [
        {"record": f"query{index}", "expr": query.replace("$__rate_interval", "5m")}
        for index, query in enumerate(queries)
    ]
    promtool(tmp_path, "check", "rules", document={"groups": [{"name": "all", "rules": rules}]})
