"""A Griffe extension that shows numpydoc as it is written."""

import re
from pathlib import Path

import griffe

# The full name of each entry of the reference, by its last part.
FULL_NAMES = {
    name.rpartition(".")[2]: name
    for page in Path(__file__).parent.glob("reference/*.md")
    for name in re.findall(r"(?m)^::: (.*)", page.read_text("utf-8"))
}


class AsWritten(griffe.Extension):
    def on_object(self, *, obj, **_):
        obj.labels.discard("dataclass")
        for section in obj.docstring.parsed if obj.docstring else ():
            if section.kind.value in ("parameters", "attributes"):
                for entry in section.value:
                    restore_type_and_default(entry, obj.docstring.value)
            elif section.title == "See Also":
                section.value.description = as_links(section.value.description)


def restore_type_and_default(entry, docstring):
    """Griffe parses a type as Python, and takes the first of a set of choices for the default."""
    line = rf"(?m)^(?:\w+, )*{re.escape(entry.name)}(?:, \w+)* : (.*?)(?:, default=(.*))?$"
    if match := re.search(line, docstring):
        entry.annotation, entry.value = match.groups()


def as_links(entries):
    """A list item for each `name : text`. Names that are not in the reference stay plain."""

    def link(name):
        first, dot, rest = re.sub(r"^(warpfit|wf)\.", "", name).partition(".")
        target = FULL_NAMES.get(first, f"warpfit.{first}") + dot + rest
        return f'<autoref identifier="{target}" optional><code>{name}</code></autoref>'

    def item(match):
        return f"- {', '.join(map(link, match[1].split(', ')))}:"

    return re.sub(r"(?m)^([\w.]+(?:, [\w.]+)*) :", item, entries)
