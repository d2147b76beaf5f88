"""What the site adds to docs/: the README as its first page, the files that it links to, and rendered mathematics."""

import html
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "CHANGELOG.md", content=changelog))
    for path in [ROOT / "LICENSE", ROOT / "CITATION.cff", *ROOT.glob("notebooks/*.ipynb")]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    """On the site, the notebooks lie below the pages."""
    return markdown.replace("](../notebooks/", "](notebooks/")


def on_page_content(content, **_):
    """Browsers draw MathML themselves, so the site needs no script from another host."""

    def rendered(found):
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    return re.sub(r'(?s)<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', rendered, content)
