"""The docs name the options, tasks, files and headings that really exist."""

import re
from pathlib import Path

import pytest

from vllm_forge.cli.tasks import TASKS
from vllm_forge.settings import FLAGS, flag

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    """Without code blocks, where a comment would look like a heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def table(page, heading):
    """The cells of each row in the table under a heading."""
    section = prose(ROOT / page).split(f"# {heading}\n")[1].split("\n#")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|")]
    return rows[2:]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_option_has_one_row():
    documented = [
        name for option, _ in table("docs/settings.md", "Options") for name in quoted(option)
    ]
    assert sorted(documented) == sorted(map(flag, FLAGS))
    assert {task for each in FLAGS.values() for task in each.tasks.split()} <= TASKS.keys()


def test_the_readme_lists_every_task():
    listed = [task for _, tasks in table("README.md", "Tasks") for task in quoted(tasks)]
    assert sorted(listed) == sorted(TASKS)


def test_the_commands_page_describes_every_task_and_its_json():
    described = [quoted(row[0])[0].split()[0] for row in table("docs/commands.md", "Commands")]
    with_keys = [task for row in table("docs/commands.md", "Output") for task in quoted(row[0])]
    assert sorted(described) == sorted(with_keys) == sorted(TASKS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_folder_map_names_real_paths_and_every_package():
    mapped = {ROOT / quoted(path)[0] for path, _ in table("docs/development.md", "The folders")}
    assert [path for path in mapped if not path.exists()] == []
    assert {init.parent for init in ROOT.glob("src/vllm_forge/*/__init__.py")} <= mapped
