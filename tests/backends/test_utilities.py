"""The C defines exactly the utility functions and macros that it uses."""

import re

import pytest
from deployed import TABLES, make_stream_network
from networks import EXAMPLES
from support import ROOT

import sparsedeploy as sd

UTILITIES = (
    "ADD|ACCUMULATE|GROUP_LOADS|ADD_FOUR|OUTLINE|ALIGNED|LIKELY|BARRIER|FLASH|READ|"
    "relu|product|short_product|high_product"
)
NETWORKS = {
    **{name: EXAMPLES[name] for name in ("sigmoid", "relu-powers", "soft-density", "constant")},
    "snv": TABLES["snv"],
    "stream": make_stream_network,
}


@pytest.mark.parametrize("core", [None, "m0plus", "portable"])
@pytest.mark.parametrize("example", NETWORKS)
def test_a_utility_is_defined_if_and_only_if_it_is_used(example, core, tmp_path):
    source = sd.export(NETWORKS[example]()[0], "c", tmp_path, "q", core=core).read_text()
    definition = rf"(?:#define|int\d\d_t) [qQ]_({UTILITIES})\b"
    used = re.findall(rf"\b[qQ]_({UTILITIES})\b", re.sub(definition, "", source))
    assert set(re.findall(definition, source)) == set(used)


def test_templates_name_utilities_only_through_use():
    pattern = re.compile(rf"(?:(?:name|NAME) }}}}|%s)_(?:{UTILITIES})\b")
    paths = (ROOT / "templates" / "c").rglob("*.j2")
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["utilities.j2"]
