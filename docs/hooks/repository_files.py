"""MkDocs hook that adds the changelog and the notebooks, which are outside docs/, to the site.

Links in the sources are relative to the repository, so that they work on a git host.
"""

from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

REPOSITORY_ROOT = Path(__file__).parents[2]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the changelog as a page, and the notebooks as downloads."""
    changelog = (REPOSITORY_ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=changelog.replace("](docs/", "](")))
    for path in sorted(REPOSITORY_ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Redirect links to the files that `on_files` adds."""
    markdown = markdown.replace("../notebooks/", "notebooks/")
    return markdown.replace("../CHANGELOG.md", "changelog.md")
