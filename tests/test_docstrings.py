"""`help()` and Shift+Tab explain every parameter of every public callable."""

import doctest
import inspect
import re
import sys
import typing

import pytest

import evalkit as ek

MAIN_NAMES = [
    *("Suite", "Suite.run", "Suite.check", "Suite.accept", "Prompt", "Function", "Run"),
    *("Run.summary", "compare", "load_cases", "exact", "contains", "judge", "scorer"),
    *("label", "workbench"),
]


def iter_public_objects():
    for name in ek.__all__:
        value = getattr(ek, name)
        if inspect.ismodule(value):
            for member_name, member in inspect.getmembers(value, inspect.isfunction):
                if member.__module__ == value.__name__ and not member_name.startswith("_"):
                    yield f"{name}.{member_name}", member
            continue
        yield name, value
        if inspect.isclass(value):
            for member_name, member in inspect.getmembers(value, callable):
                module_name = getattr(member, "__module__", None) or ""
                if module_name.startswith("evalkit") and not member_name.startswith("_"):
                    yield f"{name}.{member_name}", member


PUBLIC_OBJECTS = dict(iter_public_objects())


def parse_section_names(docstring, title):
    section = re.search(rf"^{title}:\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    return re.findall(r"^    \**(\w+):\s+\S", section[1], re.MULTILINE) if section else []


def get_parameters(value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return []  # an exception with the built-in constructor
    parameters = inspect.signature(value).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self"]


def get_option_names(value):
    """Return the keys of the TypedDict in `**options: Unpack[...]`."""
    for parameter in get_parameters(value):
        annotation = parameter.annotation
        # Python 3.11 prints an evaluated `Unpack[X]` as `*X`.
        if parameter.kind is parameter.VAR_KEYWORD and re.search(r"Unpack|^\*", str(annotation)):
            if isinstance(annotation, str):
                annotation = eval(annotation, vars(sys.modules[value.__module__]))
            return set(typing.get_args(annotation)[0].__annotations__)
    return set()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_describes_each_parameter_and_the_return_value(name):
    value = PUBLIC_OBJECTS[name]
    docstring = inspect.getdoc(value)
    assert docstring

    argument_names = parse_section_names(docstring, "Args")
    parameter_names = [parameter.name for parameter in get_parameters(value)]
    if inspect.isclass(value) and not argument_names:  # a record: its fields are its parameters
        assert set(parse_section_names(docstring, "Attributes")) >= set(parameter_names)
    else:
        assert argument_names == parameter_names

    unsupported = re.findall(r"\w+", "".join(re.findall(r"Unsupported options: (.*)", docstring)))
    assert {*parse_section_names(docstring, "Keyword Args"), *unsupported} == get_option_names(
        value
    )

    if not inspect.isclass(value) and value.__annotations__["return"] not in (None, "None"):
        assert re.search(r"^(Returns|Yields):\n", docstring, re.MULTILINE)


@pytest.mark.parametrize("name", MAIN_NAMES)
def test_main_callables_have_an_example(name):
    assert doctest.DocTestParser().get_examples(inspect.getdoc(PUBLIC_OBJECTS[name]))


@pytest.mark.parametrize(
    "name", [name for name, value in PUBLIC_OBJECTS.items() if ">>>" in (value.__doc__ or "")]
)
def test_docstring_examples_run(name):
    docstring = inspect.getdoc(PUBLIC_OBJECTS[name])
    example = doctest.DocTestParser().get_doctest(docstring, {"ek": ek}, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0
