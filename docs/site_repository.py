"""A MkDocs hook that brings the files outside docs/ into the site.

Links are written so that they work in the repository. This hook makes a page of the README, of
CONTRIBUTING.md and of every other file outside docs/ that a page links to, such as an example. It
then points the links at those pages. A link to a missing file stays broken, and fails the build.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent

# The page that each Markdown file outside docs/ becomes.
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
LANGUAGES = {".py": "python", ".sh": "bash", ".sbatch": "bash"}

# Matches a relative link up to its anchor, or code, in which nothing is a link.
CODE_OR_LINK = re.compile(r"(`+).*?\1|\]\((?P<target>[^)#:\s]+)", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages that are made from files outside docs/."""
    for path, uri in PAGES.items():
        files.append(File.generated(config, uri, content=(ROOT / path).read_text("utf-8")))
    for path in sorted(linked_paths(files)):
        if path in PAGES or path.startswith("docs/") or not (ROOT / path).is_file():
            continue
        page = File.generated(
            config, site_uri(path), content=listing(path), inclusion=InclusionLevel.NOT_IN_NAV
        )
        files.append(page)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Turns a page's links from paths in the repository into paths in the site."""
    uri = page.file.src_uri

    def relink(match: re.Match[str]) -> str:
        if match["target"] is None:
            return match[0]
        target_uri = site_uri(resolve(uri, match["target"]))
        return "](" + posixpath.relpath(target_uri, posixpath.dirname(uri) or ".")

    return CODE_OR_LINK.sub(relink, markdown)


def linked_paths(files: Files) -> set[str]:
    """Returns the paths in the repository that any page links to."""
    paths = set()
    for file in files.documentation_pages():
        for match in CODE_OR_LINK.finditer(file.content_string):
            if match["target"] is not None:
                paths.add(resolve(file.src_uri, match["target"]))
    return paths


def resolve(uri: str, target: str) -> str:
    """Returns the path in the repository that a link on the page `uri` leads to."""
    folder = "" if uri in PAGES.values() else posixpath.dirname(f"docs/{uri}")
    return posixpath.normpath(posixpath.join(folder, target))


def site_uri(path: str) -> str:
    """Returns where a file of the repository is in the site."""
    if path in PAGES:
        return PAGES[path]
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"files/{path}.md"


def listing(path: str) -> str:
    """Returns a page that shows a file's text."""
    language = LANGUAGES.get(Path(path).suffix, "text")
    text = (ROOT / path).read_text("utf-8")
    return f"# {path}\n\n````{language}\n{text}````\n"
