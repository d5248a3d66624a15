"""The public names and signatures are those of public.txt. A line there may gain options, but never lose any.

`python tests/contract/test_public.py` rewrites the file.
"""

import dataclasses
import inspect
from pathlib import Path

import pytest

import postbayes as pb

pytestmark = pytest.mark.quick

PINNED = Path(__file__).with_name("public.txt")
REFERENCE = Path(__file__).parents[2] / "docs" / "api.md"
BASES = (pb.losses.Loss, pb.rates.Rate, pb.divergences.Divergence, pb.predictives.Predictive)


def names():
    for name in pb.__all__:
        if inspect.ismodule(found := getattr(pb, name)):
            yield from ((f"{name}.{each}", getattr(found, each)) for each in found.__all__)
        else:
            yield name, found


def signature(function):
    shown = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([each for each in shown if each.name != "self" and each.name[0] != "_"]))


def described(name, found):
    if not inspect.isclass(found):
        return [name + signature(found)]
    if issubclass(found, Exception):
        return [f"{name}: {', '.join(base.__name__ for base in found.__bases__)}"]
    inherited = [key for base in BASES if base in found.__mro__[1:] for key in dir(base)]
    own = {
        key: getattr(found, key)
        for base in found.__mro__
        if base.__module__.startswith("postbayes")
        for key in vars(base)
        if key[0] != "_" and hasattr(found, key) and key not in inherited
    }
    fields = [each.name for each in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else []
    members = [
        key + (signature(each) if inspect.isroutine(each) else "")
        for key, each in own.items()
        if key not in fields
    ]
    return [
        name + signature(found.__init__ if "__init__" in vars(found) else found),
        *(f"    .{each}" for each in sorted(members)),
    ]


def listing():
    return "".join(f"{line}\n" for name, found in names() for line in described(name, found))


def test_the_names_and_signatures_are_as_pinned():
    assert listing() == PINNED.read_text("utf-8")


def test_each_name_is_documented():
    page = REFERENCE.read_text("utf-8").split()
    for name, found in names():
        assert found.__doc__, name
        assert f"postbayes.{name.partition('.')[0]}" in page, name


if __name__ == "__main__":
    PINNED.write_text(listing(), "utf-8")
