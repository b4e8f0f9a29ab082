"""What is public is a promise. To record additions, run: python -m tests.test_public_api"""

import importlib
import inspect
import re

from tests.helpers import ROOT

RECORD = ROOT / "tests" / "public_api.txt"
MODULES = re.findall(r"^\| `\.(\w+)` \|", (ROOT / "docs/api.md").read_text("utf-8"), re.M)


def signature_lines(name, function):
    """A line for each parameter, so that adding one at the end removes no line."""
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if p.kind is p.KEYWORD_ONLY else place
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else f"={p.default!r}"
        if p.name != "self":
            yield f"{name}({where}: {stars}{p.name}{default})"


def is_ours(value):
    return getattr(value, "__module__", "").startswith("dlscratch")


def current_lines():
    top = importlib.import_module("dlscratch")
    yield from (f"dlscratch.{name}" for name in top.__all__ if getattr(top, name))
    for module_name in ["config", *MODULES]:
        module = importlib.import_module(f"dlscratch.{module_name}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module_name}.{name}"
            yield from signature_lines(path, value) if inspect.isfunction(value) else [path]
            for key, member in inspect.getmembers(value) if inspect.isclass(value) else ():
                if key == "__init__" or not key.startswith("_"):
                    if inspect.isfunction(member) and is_ours(member):
                        yield from signature_lines(f"{path}.{key}", member)
                    elif isinstance(member, property) and is_ours(member.fget):
                        yield f"{path}.{key}"
    for script in [*ROOT.glob("chapters/*.py"), *ROOT.glob("dlscratch/cli/_[cm]*.py")]:
        text = script.read_text("utf-8")
        takes = re.findall(r'"(\w+)"', "".join(re.findall(r"= Chapter\((.*?)\)", text, re.S)))
        for word in [
            *takes,
            *re.findall(r'"(--[a-z-]+)"', text),
            *re.findall(r'command\("(\w+)"', text),
        ]:
            yield f"{script.stem} {word}"


def test_nothing_that_was_promised_has_gone():
    assert sorted(set(RECORD.read_text().splitlines()) - set(current_lines())) == []


def test_everything_public_is_recorded():
    assert sorted(set(current_lines()) - set(RECORD.read_text().splitlines())) == []


if __name__ == "__main__":
    promised = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("\n".join(sorted({*promised, *current_lines()})) + "\n")
