"""A new release of torch may rename anything private, so all such names stay in one module."""

import ast
import re
from pathlib import Path

import train_exporter.rank

SOURCES = [path for path in Path(train_exporter.rank.__file__).parent.rglob("*.py") if path.name != "torch_compat.py"]
PYTHONS_OWN = {
    "sys._getframe",
    "sys._current_frames",
    "sys._current_exceptions",
    "threading._register_atexit",
    "module.BaseProcess._bootstrap",
}
PRIVATE = re.compile(r"(^|\.)_[A-Za-z]\w*(\.|$)")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and PRIVATE.search(node.attr):
            owner = ast.unparse(node.value)
            if owner != "self" and not re.fullmatch(r"_?[A-Z][a-z]\w*", owner):  # not one of our own classes
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and PRIVATE.search(node.value):
            yield node.value


def test_private_attributes_and_names_in_strings_are_found():
    source = "torch._C.x; getattr(it, '_workers'); wait('torch._dynamo'); self._own; it.__next__"
    assert set(private_names(source)) == {"torch._C", "_workers", "torch._dynamo"}


def test_only_torch_compat_has_private_names_of_torch():
    found = {name for path in SOURCES for name in private_names(path.read_text())}
    assert found - PYTHONS_OWN == {"_bootstrap"}  # multiprocessing's
