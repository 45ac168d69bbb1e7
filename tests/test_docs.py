"""The manual's code runs, its links lead somewhere, and the reference is complete."""

import re
import runpy
import shlex

import models
import pytest
from helpers import ROOT

import shardlang as sl
from shardlang.cli import main
from shardlang.core import constants

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    if page == "README.md":  # with a stand-in for its download, and a text
        code = re.sub(r'"HuggingFaceTB/.*?"', repr(str(models.save_tiny_gpt2(tmp_path / "model"))), code)
        (tmp_path / "book.txt").write_text("Rows are split, and columns are whole. " * 7)
    (tmp_path / "page.py").write_text(code)
    assert "sl" in runpy.run_path("page.py", run_name="__main__")


def test_the_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [main(shlex.split(line)[1:]) for line in blocks("reports.md", "sh")[0].splitlines()] == [0] * 5


def test_the_solution_file_loads(tmp_path):
    (tmp_path / "specs").write_text(blocks("auto-shard.md", "text")[0])
    assert sl.Solution.load(tmp_path / "specs").inputs == {"input_ids": "S0R"}


def test_links_lead_to_files_and_the_readme_has_every_page():
    links = {page: re.findall(r"]\(([\w./-]+)\)", path.read_text("utf-8")) for page, path in PAGES.items()}
    assert not [link for page in PAGES for link in links[page] if not (PAGES[page].parent / link).exists()]
    assert {f"docs/{page}" for page in PAGES if page != "README.md"} <= set(links["README.md"])


def test_the_reference_has_every_public_name():
    assert set(sl.__all__) - set(constants.__all__) <= set(re.findall(r"\w+", PAGES["api.md"].read_text("utf-8")))
