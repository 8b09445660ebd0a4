"""The manual says what the code does."""

import re
from pathlib import Path

import pytest

from lmcache_ascend.cli import findings
from lmcache_ascend.core.labels import DropReason, MissReason
from lmcache_ascend.store.process import metrics as store_metrics
from lmcache_ascend.testing.connector import KV_TRANSFER_CONFIG
from lmcache_ascend.transfer.stats import METRICS
from tests.store.conftest import local as local

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def first_column(heading):
    section = (ROOT / "docs/metrics.md").read_text().split(f" {heading}\n")[1].split("\n#")[0]
    return set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if page.name not in PAGES[0].read_text()] == []


def test_the_architecture_page_names_real_files():
    text = (ROOT / "docs/architecture.md").read_text().replace("`vllm/", "`integration/vllm/")
    paths = re.findall(r"`([\w/]+\.py)`", text)
    assert paths and [path for path in paths if not (ROOT / "lmcache_ascend" / path).exists()] == []


def test_the_manual_and_status_explain_the_same_reasons_and_the_code_gives_each():
    assert first_column("Why tokens miss") == set(findings.REASONS) == set(MissReason)
    assert first_column("Why saves are dropped") == set(DropReason)
    sources = [path for path in (ROOT / "lmcache_ascend").rglob("*.py") if "cli" not in path.parts]
    code = "".join(path.read_text() for path in sources if path.name != "labels.py")
    names = [(f"{type(each).__name__}.{each.name}", each) for each in (*MissReason, *DropReason)]
    assert [name for name, each in names if name not in code and f'"{each}"' not in code] == []


def test_every_launch_line_for_the_newest_release_has_its_usual_role():
    for name in "README.md", "docker/compose.yaml", "docker/kubernetes.yaml":
        roles = re.findall(r'"kv_role":"(\w+)"', (ROOT / name).read_text())
        assert roles == ["kv_producer"] == [KV_TRANSFER_CONFIG["kv_role"]]


@pytest.mark.slow
def test_the_page_on_roles_names_every_effect():
    from lmcache_ascend.integration.vllm.launch.effects import EFFECTS, Harm

    stopping, warned = (ROOT / "docs/roles.md").read_text().split("## What gets a warning")
    for text, fatal in (stopping, True), (warned, False):
        effects = [e for e in EFFECTS if (e.harm in (Harm.WRONG, Harm.REFUSED)) == fatal]
        rows = re.findall(r"^\| `([^`]+)`", text, re.MULTILINE)
        assert rows == [effect.name for effect in effects if effect.harm is not Harm.NONE]


@pytest.mark.slow
def test_the_metrics_table_and_the_dashboard_name_the_connectors_metrics():
    from lmcache_ascend.integration.vllm.metrics import PREFIX

    names = {name if metric.is_gauge else f"{name}_total" for name, metric in METRICS.items()}
    assert first_column("Metrics") == names
    dashboard = (ROOT / "examples/grafana-dashboard.json").read_text()
    assert set(re.findall(r"vllm:\w+", dashboard)) == {PREFIX + name for name in names}
    alerts = (ROOT / "examples/prometheus-alerts.yaml").read_text()
    assert set(re.findall(rf"{PREFIX}(\w+)", alerts)) <= names


def test_the_manual_lists_the_stores_metrics_and_the_examples_use_no_others(local):
    names = {
        family.name.removeprefix(store_metrics.PREFIX) + "_total" * (family.type == "counter")
        for family in store_metrics.families(local().store.status())
    }
    assert first_column("The store's metrics") == names
    for example in "grafana-dashboard.json", "prometheus-alerts.yaml":
        text = (ROOT / "examples" / example).read_text()
        used = set(re.findall(rf"(?<!vllm:){store_metrics.PREFIX}(\w+)", text))
        assert used and used <= names


def test_the_manual_lists_every_alert():
    rules = (ROOT / "examples/prometheus-alerts.yaml").read_text()
    assert first_column("Alerts") == set(re.findall(r"alert: (\w+)", rules))
