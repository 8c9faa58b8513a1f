"""Extracts the dstack configurations from the output of `pytest-fabric show`."""

import re

import yaml


def extract_configurations(output):
    files = re.findall(r"<<'END OF FILE'\n(.*?)^END OF FILE$", output, re.M | re.S)
    return [yaml.safe_load(text) for text in files]
