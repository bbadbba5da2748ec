"""The architecture page names files that exist, and the bounds that the package declares."""

import re
import tomllib

from harness.servers import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()


def test_every_path_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert "http/connection.py" in paths
    assert not [p for p in paths if not ((ROOT / "gateway" / p).exists() or (ROOT / p).exists())]


def test_every_bound_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        (re.match(r"[\w-]+", requirement)[0], bound)
        for requirement in project["dependencies"] + project["optional-dependencies"]["vllm"]
        for bound in re.findall(r"(?:<|==)[\d.]+", requirement)
    }
    assert set(re.findall(r"^\| ([\w-]+) \| `((?:<|==)[\d.]+)` \|", PAGE, re.MULTILINE)) == declared
