"""Parsing of lists and dicts in Python's `repr` syntax, which is what `DataFrame.to_csv` writes."""

import ast
import datetime
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from evalkit.cases.cells import parse_json_container, to_json_value

CONTAINER_PREFIXES = ("[", "{", "('")

_STRING_PATTERN = r"""'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?"""
_UNQUOTED_PATTERN = r"(?<![\w.])-?(?:\d[\d.]*+(?:e[-+]?\d+)?|nan|inf|True|False|None)(?![\w.])"
# Group 1 is a value or a closing bracket. Group 2 is the whitespace after it, if another value
# follows without a comma, as in a NumPy array. Also matches <NA> and a no-break space.
_TOKEN_PATTERN = (
    rf"({_STRING_PATTERN}|{_UNQUOTED_PATTERN}|[\]}}])(\s++(?=-?[\w'\"\[{{]))?|<NA>|\xa0"
)
# Constructors that are replaced by their first argument, as in np.int64(3) or Decimal('1.5').
_WRAPPER_PATTERN = r"(?:np\.)?(?:array|list|str_|bool_|u?int\d+|float\d+|Decimal|UUID|\w*Path)"
_CONSTANTS = {"nan": None, "NaT": None, "inf": float("inf")}
_NUMPY_BOOLEANS = {"np.True_": True, "np.False_": False}
_DATE_TYPES = {"datetime.date": datetime.date, "datetime.datetime": datetime.datetime}
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, LookupError, MemoryError, RecursionError)


def parse_container_literal(cell: Any) -> Any:
    """Parse a cell that holds a list or dict as JSON or Python text. Otherwise return None."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(CONTAINER_PREFIXES):
        return None
    if (container := parse_json_container(cell)) is not None:
        return container
    with suppress(*_PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
        source = re.sub(_TOKEN_PATTERN, _repair_token, cell.strip())
        container = to_json_value(_evaluate_node(ast.parse(source, mode="eval").body))
    return container if isinstance(container, list | dict) else None


def is_python_repr(cell: str) -> bool:
    """Return whether `repr` may have produced `cell`.

    The result is False only for valid JSON that `repr` would format differently.
    """
    with suppress(ValueError, RecursionError):
        return repr(json.loads(cell)) == cell
    return True


def _repair_token(match: re.Match[str]) -> str:
    """Return valid Python source for a match of _TOKEN_PATTERN."""
    token, whitespace = match.groups()
    if token is None:
        return "None" if match[0] == "<NA>" else " "
    # Without the comma, Python would concatenate ['a' 'b'] to ['ab'].
    return f"{token}," if whitespace else token


def _evaluate_node(node: Any) -> Any:
    """Evaluate like `ast.literal_eval`, but accept NumPy and pandas scalars. No code is run."""
    match node:
        case ast.List() | ast.Tuple():
            return [_evaluate_node(item) for item in node.elts]
        case ast.Set() if all(isinstance(item, ast.Constant) for item in node.elts):
            return ast.literal_eval(node)
        case ast.Dict():
            pairs = zip(node.keys, node.values, strict=True)
            mapping = {_evaluate_node(key): _evaluate_node(value) for key, value in pairs}
            if len(mapping) < len(node.keys):
                raise ValueError("a key is given twice")
            return mapping
        case ast.Name():
            return _CONSTANTS[node.id]
        case ast.Attribute():
            return _NUMPY_BOOLEANS[ast.unparse(node)]
        case ast.UnaryOp(op=ast.USub()):
            return -_evaluate_node(node.operand)
        case ast.Call():
            return _evaluate_call(node)
    return ast.literal_eval(node)


def _evaluate_call(node: ast.Call) -> Any:
    """Evaluate a call of a wrapper or date constructor. Raise KeyError for any other function."""
    function_name = ast.unparse(node.func)
    arguments = [_evaluate_node(argument) for argument in node.args]
    if re.fullmatch(_WRAPPER_PATTERN, function_name):
        return arguments[0]
    if function_name == "Timestamp":
        return str(arguments[0]).replace(" ", "T")
    return _DATE_TYPES[function_name](*arguments)
