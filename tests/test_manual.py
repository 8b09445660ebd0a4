"""The manual says what the code does."""

import ast
import json
import re
from pathlib import Path

import pytest

from lmcache_ascend.cli import status

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def first_column(heading):
    section = (ROOT / "docs/metrics.md").read_text().split(f" {heading}\n")[1].split("\n#")[0]
    return set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE))


def strings_in(*paths):
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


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


def test_the_path_of_a_request_names_real_files():
    text = (ROOT / "docs/architecture.md").read_text().replace("`vllm/", "`integration/vllm/")
    paths = re.findall(r"`([\w/]+\.py)`", text)
    assert paths and [path for path in paths if not (ROOT / "lmcache_ascend" / path).exists()] == []


def test_the_manual_and_status_explain_the_same_reasons_and_the_code_gives_each():
    assert first_column("Why tokens miss") == set(status._REASONS)
    sources = [path for path in (ROOT / "lmcache_ascend").rglob("*.py") if "cli" not in path.parts]
    given = strings_in(*sources)
    assert first_column("Why tokens miss") | first_column("Why saves are dropped") <= given


@pytest.mark.slow
def test_the_metrics_table_and_the_dashboard_name_the_connectors_metrics():
    from lmcache_ascend.integration.vllm.metrics import METRICS, PREFIX

    names = {name if metric.is_gauge else f"{name}_total" for name, metric in METRICS.items()}
    assert first_column("Metrics") == names
    dashboard = json.loads((ROOT / "examples/grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert set(re.findall(r"vllm:\w+", " ".join(queries))) == {PREFIX + name for name in names}
