"""Parses the XML subset of NCCL's topology files.

An XML library would accept files that NCCL rejects, so this follows NCCL's own grammar
(src/graph/xml.cc, 2.30). Like NCCL, it does not expand entities.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from pytest_fabric.core.errors import Unknown

MAX_CHARACTERS = 1 << 20  # Not a limit of NCCL. The largest published files have about 15,000.
MAX_DEPTH = 256  # Not a limit of NCCL. It applies to the elements that NCCL ignores.
MAX_ELEMENTS = 255
MAX_ATTRIBUTES = 16
MAX_TOKEN_BYTES = 253

_ALLOWED_CHILDREN = {
    "": ("system",),
    "system": ("cpu",),
    "cpu": ("pci", "nic"),
    "pci": ("pci", "gpu", "nic", "pcilink"),
    "gpu": ("nvlink", "c2c"),
    "nic": ("net",),
}
_NOT_BLANK = re.compile(r"[^ \r\n]")
_END_OF_NAME = re.compile(r"[= >/\r\n]")
_CHARACTER_NAMES = {
    "\t": "a tab",
    "\n": "a line break",
    "\r": "a line break",
    "\ufeff": "a byte order mark",
}


class TopologyError(Unknown):
    """NCCL would reject the file, or ignore all of it."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}", "Correct the file, or get a new one.")
        self.line = line


@dataclass
class XmlElement:
    name: str
    line: int
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["XmlElement"] = field(default_factory=list)

    def find_children(self, name: str) -> list["XmlElement"]:
        return [child for child in self.children if child.name == name]

    def iterate_descendants(self) -> Iterator["XmlElement"]:
        for child in self.children:
            yield child
            yield from child.iterate_descendants()


_TagForm = Literal["open", "close", "single"]


class _XmlScanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.line = 1

    def iterate_tags(self) -> Iterator[tuple[XmlElement, _TagForm]]:
        while start := _NOT_BLANK.search(self.text, self.position):
            self._move_to(start.start())
            self._expect("<", self._read_character(), "between tags")
            name, delimiter = self._read_name()
            if name.startswith("!--"):
                self._skip_past("-->", start.start() + len("<!--"), "a comment")
            elif name.startswith("?"):
                raise TopologyError(self.line, "NCCL cannot read an <?xml ...?> prolog")
            else:
                yield self._read_tag(name, delimiter)

    def _read_tag(self, name: str, delimiter: str) -> tuple[XmlElement, _TagForm]:
        element = XmlElement(name, self.line)
        form: _TagForm = "open"
        if not name and delimiter == "/":
            form = "close"
            element.name, delimiter = self._read_name()
        else:
            delimiter = self._read_attributes(element, delimiter)
            if delimiter == "/":
                form = "single"
                _, delimiter = self._read_name()
        self._expect(">", delimiter, f"inside the tag <{element.name}>")
        return element, form

    def _read_attributes(self, element: XmlElement, delimiter: str) -> str:
        count = 0  # Each extra space is an unnamed attribute, which counts toward the limit.
        while delimiter == " ":
            key, delimiter = self._read_token()
            value = ""
            if delimiter == "=":
                value, delimiter = self._read_value(key), self._read_character()
            if count < MAX_ATTRIBUTES:
                element.attributes.setdefault(key, value)
            count += 1
        return delimiter

    def _read_value(self, key: str) -> str:
        quote = self._read_character()
        if quote not in "\"'":
            raise TopologyError(self.line, f"the value of {key!r} is not in quotes")
        start = self.position
        self._skip_past(quote, start, f"the value of {key!r}")
        return self._check_length(self.text[start : self.position - 1], f"the value of {key!r}")

    def _read_name(self) -> tuple[str, str]:
        name, delimiter = self._read_token()
        if delimiter == "=":
            raise TopologyError(
                self.line, f"a space must come before the '=' in {name + delimiter!r}"
            )
        return name, delimiter

    def _read_token(self) -> tuple[str, str]:
        """Return the next token and its delimiter."""
        start = self.position
        end = _END_OF_NAME.search(self.text, start)
        self._move_to(end.start() if end else len(self.text))
        token = self._check_length(self.text[start : self.position], "a name")
        return token, self._read_character()

    def _read_character(self) -> str:
        if self.position == len(self.text):
            raise TopologyError(self.line, "the file ends inside a tag")
        self._move_to(self.position + 1)
        return self.text[self.position - 1]

    def _skip_past(self, terminator: str, start: int, description: str) -> None:
        end = self.text.find(terminator, start)
        if end < 0:
            raise TopologyError(self.line, f"the file ends inside {description}")
        self._move_to(end + len(terminator))

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _check_length(self, token: str, description: str) -> str:
        if len(token.encode(errors="replace")) > MAX_TOKEN_BYTES:
            raise TopologyError(
                self.line, f"{description} is longer than NCCL's {MAX_TOKEN_BYTES} bytes"
            )
        return token

    def _expect(self, expected: str, actual: str, context: str) -> None:
        if actual != expected:
            description = _CHARACTER_NAMES.get(actual, repr(actual))
            raise TopologyError(
                self.line - (actual == "\n"), f"NCCL cannot read {description} {context}"
            )


def parse_system_element(text: str) -> XmlElement:
    """Return the <system> element, without the descendants that NCCL ignores."""
    if len(text) > MAX_CHARACTERS:
        raise TopologyError(1, f"not a topology: it has over {MAX_CHARACTERS:,} characters")
    document = XmlElement("", 1)
    path = [document]
    ignored: list[XmlElement] = []
    element_count = 0
    for element, form in _XmlScanner(text).iterate_tags():
        if form == "close":
            _close_element(element, path, ignored)
        elif ignored or element.name not in _ALLOWED_CHILDREN.get(path[-1].name, ()):
            if element.name == "graphs" and not element_count:
                raise TopologyError(element.line, "not a topology: it is an NCCL_GRAPH_FILE")
            if form == "open":
                ignored.append(element)
        else:
            element_count += 1
            path[-1].children.append(element)
            if form == "open":
                path.append(element)
        if element_count > MAX_ELEMENTS:
            raise TopologyError(element.line, f"NCCL reads at most {MAX_ELEMENTS} elements")
        if len(ignored) > MAX_DEPTH:
            raise TopologyError(element.line, f"elements are nested more than {MAX_DEPTH} deep")
    if unclosed := path[1:] + ignored:
        raise TopologyError(unclosed[-1].line, f"<{unclosed[-1].name}> is never closed")
    if not document.children:
        raise TopologyError(1, "not a topology: it has no <system> element")
    if len(document.children) > 1:
        raise TopologyError(document.children[1].line, "NCCL uses only the first <system>")
    return document.children[0]


def _close_element(tag: XmlElement, path: list[XmlElement], ignored: list[XmlElement]) -> None:
    if ignored:
        ignored.pop()  # NCCL keeps no name for an element that it ignores, so any tag closes it.
    elif len(path) == 1:
        raise TopologyError(tag.line, f"</{tag.name}> has no opening tag")
    elif (opened := path.pop()).name != tag.name:
        raise TopologyError(tag.line, f"</{tag.name}> closes <{opened.name}> of line {opened.line}")
