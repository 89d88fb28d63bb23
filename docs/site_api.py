"""A MkDocs hook that makes the API reference, with a page for each public class and function.

The names come from tests/surface.txt, so the reference shows exactly what users may rely on.
"""

import json
import logging
from collections import defaultdict
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

SURFACE = Path(__file__).resolve().parent.parent / "tests" / "surface.txt"
OVERVIEW = "api.md"

log = logging.getLogger("mkdocs.hooks.site_api")


def read_surface() -> dict[str, list[str]]:
    """Returns the full name of each public class and function, with its public members."""
    members: dict[str, list[str]] = {}
    for line in SURFACE.read_text("utf-8").splitlines():
        if not line.startswith("tfloop."):  # The other lines are flags.
            continue
        name = line.partition("(")[0]
        owner, _, member = name.rpartition(".")
        if owner not in members:  # The lines are sorted, so a class comes before its members.
            members[name] = []
        elif member != "__init__":  # The constructor is shown as the class's own signature.
            members[owner].append(member)
    return members


MEMBERS = read_surface()
NAMES_BY_URI = {f"api/{name}.md": name for name in MEMBERS}


def on_config(config: MkDocsConfig) -> None:
    """Adds the pages to the navigation, under the overview."""
    section = find_section(config.nav, "API reference")
    for uri, name in NAMES_BY_URI.items():
        section.append({name.removeprefix("tfloop."): uri})


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages, each of which is one instruction to mkdocstrings."""
    for uri, name in NAMES_BY_URI.items():
        options = {"members": MEMBERS[name], "inherited_members": MEMBERS[name]}
        content = f"::: {name}\n    options: {json.dumps(options)}\n"
        files.append(File.generated(config, uri, content=content))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Appends a list of the pages to the overview, by module."""
    if page.file.src_uri != OVERVIEW:
        return markdown
    links_by_module = defaultdict(list)
    for uri, name in NAMES_BY_URI.items():
        module, _dot, short_name = name.rpartition(".")
        links_by_module[module].append(f"- [`{short_name}`]({uri})\n")
    for module, links in links_by_module.items():
        markdown += f"\n## {module}\n\n" + "".join(links)
    return markdown


def on_page_content(html: str, page: Page, **_: object) -> None:
    """Warns of a public member that mkdocstrings did not find, which it would just leave out."""
    name = NAMES_BY_URI.get(page.file.src_uri)
    if name is None:
        return
    for member in MEMBERS[name]:
        if f'id="{name}.{member}"' not in html:
            log.warning(f"The API reference lacks {name}.{member}.")


def find_section(nav: list, title: str) -> list | None:
    """Returns the entries of the navigation's section with that title, at any depth."""
    for entry in nav:
        if not isinstance(entry, dict):
            continue
        for name, children in entry.items():
            if name == title:
                return children
            if isinstance(children, list) and (section := find_section(children, title)):
                return section
    return None
