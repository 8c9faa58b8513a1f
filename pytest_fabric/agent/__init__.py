"""All code that runs on a node. It needs only Python 3.6 and pynvml, and evaluates nothing."""
