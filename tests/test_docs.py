"""Runs the examples of each page in order, and follows its links."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.conftest import EXAMPLES, ROOT

PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    """Each block's language, code, and settings: `file=NAME` to save it, `status=N` to expect."""
    found = re.findall(r"^```(\w+)([^\n]*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [
        (language, code, dict(re.findall(r"(\w+)=(\S+)", rest))) for language, rest, code in found
    ]


@every_page
def test_examples_run(page, cli, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    names = {"__name__": "__main__"}
    for language, code, settings in blocks(page):
        if "file" in settings:
            (tmp_path / settings["file"]).write_text(code)
        elif language == "python" and "import jax" in code:
            # JAX starts threads, which the other tests must not inherit.
            subprocess.run([sys.executable, "-c", code], check=True)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "sh":
            # The README's commands set up an environment first; the tests already have one.
            commands = re.findall(r"(?:^|bin/)shardplan (.*)", code.replace("\\\n", ""), re.M)
            assert commands or "pytest" in code, f"fence this as console:\n{code}"
            for command in commands:
                cli(*shlex.split(command, comments=True), status=int(settings.get("status", 0)))


@every_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`.*?`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
