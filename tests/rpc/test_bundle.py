import ast
from pathlib import Path

import pynvml

from pytest_fabric.rpc.bundle import split_pynvml


def dump_statements(*sources):
    return {ast.dump(statement) for source in sources for statement in ast.parse(source).body}


def test_split_pynvml_preserves_every_statement():
    source = Path(pynvml.__file__).read_text()
    rest, functions = split_pynvml(source)
    assert "nvmlDeviceGetName" in functions
    assert dump_statements(rest, *functions.values()) == dump_statements(source)


def test_split_pynvml_is_not_confused_by_unindented_text_in_a_function():
    function = '@decorate\ndef nvmlA():\n    return """\ndef nvmlB():\nx = 1\n"""'
    assert split_pynvml(f"y = 2\n{function}\nz = 3") == ("y = 2\nz = 3", {"nvmlA": function})
