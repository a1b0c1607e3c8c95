"""A program that follows a released manual keeps working."""

import re
from contextlib import closing

import click
import pytest

from tests.project import Project
from tests.test_docs import ROOT, blocks, command_named, commands, follow, has_tasks
from tests.upgrade.releases import COMMITS, export


@pytest.fixture(scope="module", params=COMMITS)
def manual(request, tmp_path_factory):
    return export(request.param, ["README.md", "docs"], tmp_path_factory.mktemp("manual"))


def pages(manual):
    return [manual / "README.md", *sorted(manual.glob("docs/*.md"))]


def test_every_import_that_it_shows_works(manual):
    pytest.importorskip("django.tasks", reason="Django 6 is not installed; it needs Python 3.12")
    code = "".join(block for page in pages(manual) for block in blocks(page, "python"))
    imports = set(re.findall(r"^(?:from|import) sooner\b.*", code, re.M))
    assert len(imports) > 5
    for line in imports:
        exec(line, {})


def test_every_command_that_it_shows_takes_its_options(manual):
    shown = [words for page in pages(manual) for words in commands(page)]
    assert len(shown) > 20
    for words in shown:
        command, rest = command_named(words)
        assert command, words
        command.make_parser(click.Context(command)).parse_args(rest)


def test_its_examples_that_have_since_been_rewritten_can_be_followed(
    manual, tmp_path, postgres, postgres_url
):
    """The other examples are still in today's manual, which has its own tests."""
    for page in filter(has_tasks, pages(manual)):
        today = ROOT / page.relative_to(manual)
        if today.exists() and set(blocks(page, "python")) <= set(blocks(today, "python")):
            continue
        (folder := tmp_path / page.stem).mkdir()
        with closing(Project(folder, f"{postgres_url}_{page.stem.lower()}")) as project:
            project.env["DATABASE_URL"] = postgres.url
            follow(page, project)
