"""Hooks for MkDocs, which add the README, the changelog and the examples, and show doctests."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files, config):
    for source, page in PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / source).read_text()))
    for example in (ROOT / "examples").rglob("*.py"):
        code = f"# {example.name}\n\n````python\n{example.read_text()}````\n"
        page = File.generated(
            config, str(example.relative_to(ROOT).with_suffix(".md")), content=code
        )
        page.inclusion = page.inclusion.NOT_IN_NAV
        files.append(page)
    return files


def on_page_markdown(markdown, **_):
    """Links are written for the files' places in the repository."""
    markdown = re.sub(r"\]\((?:docs/|\.\./)", "](", markdown)
    markdown = re.sub(r"\]\((examples/[\w/]+)\.py\)", r"](\1.md)", markdown)
    for source, page in PAGES.items():
        markdown = markdown.replace(f"]({source}", f"]({page}")
    return markdown


class FencedDoctests(griffe.Extension):
    """Markdown would take the `>>>` of a docstring's last lines for a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = r"\1```pycon\n\g<0>\n\1```"
            obj.docstring.value = re.sub(r"(?ms)^( *)>>> .*", fenced, obj.docstring.value)
