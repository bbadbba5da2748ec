"""The manual's `sh` and `python` examples run, against the quick start's server."""

import os
import re
import subprocess
import sys

import pytest

from gateway.chat.families import known_families
from gateway.settings import Settings
from harness.servers import BIN, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(data: .*?)^```)?", re.DOTALL | re.MULTILINE
)
MARKS = {"sh": [], "python": [pytest.mark.slow]}  # Each of these takes seconds to import.
EXAMPLES = [
    pytest.param(*example, id=f"{page.stem}-{number}", marks=MARKS[example[0]])
    for page in PAGES
    for number, example in enumerate(EXAMPLE.findall(page.read_text()))
]


@pytest.mark.parametrize(("language", "code", "shown"), EXAMPLES)
def test_an_example(local, language, code, shown):
    code = code.replace("localhost:8080", f"127.0.0.1:{local.port}")
    command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    assert '{"error"' not in result.stdout
    if shown:
        assert result.stdout.strip() == shown.strip()


def test_every_option_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    flags = {f"--{name.replace('_', '-')}" for name in Settings.model_fields} - {"--model"}
    assert not [flag for flag in flags if flag not in manual]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_every_family_is_in_the_manuals_table():
    table = (ROOT / "docs/models.md").read_text().partition("## How the format")[0]
    assert not [name for name in known_families() if f"`{name}`" not in table]
