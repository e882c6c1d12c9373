"""MkDocs hooks. They bring in the README, the examples and the command's help, uncopied."""

import re
from pathlib import Path

from mkdocs.structure.files import File
from typer.testing import CliRunner

from warpfit.cli import app

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text("utf-8"),
        "CONTRIBUTING.md": (ROOT / "CONTRIBUTING.md").read_text("utf-8"),
        "LICENSE.md": f"# Licence\n\n{(ROOT / 'LICENSE').read_text('utf-8')}",
    }
    for path in ROOT.glob("examples/*.py"):
        code = path.read_text("utf-8")
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{code}```\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def with_help(match):
    result = CliRunner().invoke(app, [match[1], "--help"], prog_name="warpfit")
    return f"```text\n{result.output}```"


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"```console\n\$ warpfit (\w+) --help\n```", with_help, markdown)
    # Links are written for the repository. Point them at the site's pages.
    markdown = markdown.replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.md)")
    markdown = markdown.replace("](../README.md", "](index.md")
    markdown = markdown.replace("](../CONTRIBUTING.md", "](CONTRIBUTING.md")
    return re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)
