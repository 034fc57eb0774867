"""The parser of `suite.yaml`, which reports each error with its line number."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from evalkit._utils.redaction import register_dotenv_secrets
from evalkit._utils.text import format_list
from evalkit.cases import find_yaml_key_line, read_yaml
from evalkit.errors import ConfigError, format_suggestion
from evalkit.gate.rules import parse_rules
from evalkit.scorers.base import FunctionScorer, Scorer
from evalkit.scorers.rubric import resolve_rubric_path
from evalkit.storage.paths import read_suite_name, resolve_suite_file
from evalkit.suite.importer import SuiteImporter
from evalkit.suite.schema import (
    ConversationSection,
    SuiteFile,
    TaskSection,
    build_scorer_options_model,
    get_scorer_factories,
)
from evalkit.tasks.command import Command
from evalkit.tasks.conversation import Conversation
from evalkit.tasks.function import Function
from evalkit.tasks.http import Http
from evalkit.tasks.prompt import Prompt
from evalkit.tasks.recorded import Recorded
from evalkit.tasks.task import Task

ResultT = TypeVar("ResultT")
KeyPath = Sequence[str | int]  # the keys and list indexes that lead to a value in the YAML

# By the key that selects the type. "model" is last because the other types also accept that key.
_TASK_CLASSES: dict[str, Callable[..., Task]] = {
    "function": Function,
    "column": Recorded,
    "http": Http,
    "command": Command,
    "model": Prompt,
}


def load_suite_file(path: Path, factory: Callable[..., ResultT]) -> ResultT:
    """Parse a suite file, and call `factory` with the keyword arguments of `Suite`.

    Args:
        path: The suite file, or a directory that contains `suite.yaml`.
        factory: `Suite`, or a function with the same parameters.

    Returns:
        What `factory` returns.

    Raises:
        ConfigError: From the parser or from `factory`, prefixed with the path of the file.
    """
    parser = _SuiteFileParser(resolve_suite_file(path))
    arguments = parser.parse_arguments()
    with parser.locate_errors():
        return factory(**arguments)


class _LocatedConfigError(ConfigError):
    """A ConfigError whose message already starts with its file and line."""


class _SuiteFileParser:
    """Converts the sections of one suite file into a task, scorers and other `Suite` arguments."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._directory = path.parent
        self._importer = SuiteImporter(path.parent)

    @contextmanager
    def locate_errors(self, *key_path: str | int) -> Iterator[None]:
        """Prefix a ConfigError with the file and the line of `key_path`. The innermost use wins."""
        try:
            yield
        except _LocatedConfigError:
            raise
        except ConfigError as error:
            line = f", line {find_yaml_key_line(self._path, key_path)}" if key_path else ""
            raise _LocatedConfigError(f"{self._path}{line}: {error}") from error.__cause__

    def parse_arguments(self) -> dict[str, Any]:
        """Read the file, and return the keyword arguments of `Suite`."""
        register_dotenv_secrets(self._directory)  # an error in an imported module may quote one
        arguments = self._validate_section(SuiteFile, read_yaml(self._path), [])
        arguments["name"] = read_suite_name(self._path)
        arguments["dir"] = self._directory
        if isinstance(arguments["cases"], str):
            arguments["cases"] = self._directory / arguments["cases"]
        if isinstance(arguments.get("gate"), dict):
            # `Suite` parses the rules too, but cannot report the line of an invalid one.
            for rule_name, value in arguments["gate"].items():
                with self.locate_errors("gate", rule_name):
                    parse_rules({rule_name: value})
        arguments["task"] = self._parse_task(arguments.get("task"), ["task"])
        arguments["scorers"] = [
            self._parse_scorer(entry, index) for index, entry in enumerate(arguments["scorers"])
        ]
        for hook_name in arguments.keys() & {"setup", "teardown"}:
            with self.locate_errors(hook_name):
                arguments[hook_name] = self._importer.import_function(arguments[hook_name])
        return arguments

    def _validate_section(
        self, schema: type[BaseModel], section: Any, key_path: KeyPath
    ) -> dict[str, Any]:
        """Validate `section` against `schema`, and return the values that it sets, except nulls."""
        try:
            values = schema.model_validate(section).model_dump(by_alias=True, exclude_unset=True)
        except ValidationError as validation_error:
            # A misspelt key is both unknown and missing. Report it as unknown, with a suggestion.
            errors = validation_error.errors()
            unknown_key_errors = [error for error in errors if error["type"] == "extra_forbidden"]
            error = (unknown_key_errors or errors)[0]
            key = str(error["loc"][0]) if error["loc"] else None
            valid_keys = [field.alias or name for name, field in schema.model_fields.items()]
            match error["type"]:
                case "extra_forbidden":
                    message = f"unknown key {key!r}. {format_suggestion(key or '', valid_keys)}"
                case "missing":
                    message = f"`{key}` is missing."
                case "model_type":
                    message = f"expected keys such as {format_list(valid_keys[:3])}."
                case _:
                    message = f"{key}: {error['msg']}."
            with self.locate_errors(*key_path, key or 0):
                raise ConfigError(message) from None
        return {key: value for key, value in values.items() if value is not None}

    def _parse_task(self, section: Any, key_path: KeyPath) -> Task:
        """Build the task of a `task` section, wrapped in a `Conversation` if it has that key."""
        with self.locate_errors(*key_path):
            options = self._validate_section(TaskSection, section, key_path)
            conversation_section = options.pop("conversation", False)
            task = self._build_task(options, key_path)
        if conversation_section is False:
            return task
        if conversation_section is True:
            conversation_section = {}
        key_path = [*key_path, "conversation"]
        options = self._validate_section(ConversationSection, conversation_section, key_path)
        if "user" in options:
            options["user"] = self._parse_task(options["user"], [*key_path, "user"])
        with self.locate_errors(*key_path):
            return Conversation(task, **options)

    def _build_task(self, options: dict[str, Any], key_path: KeyPath) -> Task:
        """Build a task from the validated keys of a `task` section, other than `conversation`."""
        type_keys = [key for key in _TASK_CLASSES if key in options]
        if not type_keys or len(set(type_keys) - {"model"}) > 1:
            raise ConfigError(f"A task has exactly one of: {', '.join(_TASK_CLASSES)}.")
        if "system" in options and "system_file" in options:
            raise ConfigError("Give system or system_file, not both.")
        type_key = type_keys[0]
        task_class = _TASK_CLASSES[type_key]
        first_argument = options.pop(type_key)
        model = options.pop("model", None)
        prompt = options.pop("system", None)
        if prompt_file := options.pop("system_file", None):
            prompt = self._directory / prompt_file
        for key in options:
            if key not in inspect.signature(task_class).parameters:
                with self.locate_errors(*key_path, key):
                    raise ConfigError(f"`{key}` does not apply to a task with `{type_key}`.")

        if "tools" in options:
            options["tools"] = self._load_tools(options["tools"])
        if "handler" in options:
            options["handler"] = self._importer.import_function(options["handler"])
        self._resolve_file_options(options)
        if type_key == "model":
            return Prompt(first_argument, prompt, dir=self._directory, **options)
        if type_key == "command" or options.keys() & {"start_command", "cwd"}:
            options["cwd"] = self._directory / options.get("cwd", ".")
            if not options["cwd"].is_dir():
                with self.locate_errors(*key_path, "cwd"):
                    raise ConfigError(f"`cwd` is {options['cwd']}, which is not a directory.")
        if type_key == "function":
            first_argument = self._importer.import_function(first_argument)
        return task_class(first_argument, **options).with_overrides(prompt, model)

    def _load_tools(self, tools: Any) -> list[Any]:
        """Return the functions and schemas of `tools`: a list, a `module:function` or a file."""
        if isinstance(tools, str):
            tools = [tools] if ":" in tools else read_yaml(self._directory / tools)
        if not (isinstance(tools, list) and all(isinstance(tool, str | dict) for tool in tools)):
            raise ConfigError("`tools` must hold a list of tools.")
        return [
            self._importer.import_function(tool) if isinstance(tool, str) else tool
            for tool in tools
        ]

    def _parse_scorer(self, entry: Any, index: int) -> Scorer:
        """Build the scorer of one entry in `scorers`: a bare name, or `{name: options}`."""
        with self.locate_errors("scorers", index):
            section = dict(entry) if isinstance(entry, dict) else {str(entry): None}
            name = str(section.pop("name")) if "name" in section else None
            keys = ("better", "version", "depends_on") if "function" in section else ()
            options: dict[str, Any] = {key: section.pop(key) for key in keys if key in section}
            if len(section) != 1:
                raise ConfigError("Give each scorer a line of its own, with its options under it.")
            [(scorer_type, value)] = section.items()
            if scorer_type == "function":
                return FunctionScorer(self._importer.import_function(str(value)), name, **options)

            factories = get_scorer_factories()
            if scorer_type not in factories:
                suggestion = format_suggestion(str(scorer_type), [*factories, "function"])
                raise ConfigError(f"There is no scorer {scorer_type!r}. {suggestion}")
            options = self._parse_scorer_options(scorer_type, value, index)
            if name is not None:
                options["name"] = name
            return factories[scorer_type](**options)

    def _parse_scorer_options(self, scorer_type: str, value: Any, index: int) -> dict[str, Any]:
        """Convert the value under a built-in scorer's key into its factory's keyword arguments."""
        parameters = inspect.signature(get_scorer_factories()[scorer_type]).parameters
        # A mapping holds keyword arguments, and any other value is the first argument. The first
        # argument of `fields`, which is called `names`, can itself be a mapping.
        has_keywords = isinstance(value, dict) and (scorer_type != "fields" or "names" in value)
        if value is not None and not has_keywords:
            value = {next(iter(parameters)): value}
        options = self._validate_section(
            build_scorer_options_model(scorer_type), value or {}, ["scorers", index, scorer_type]
        )
        if isinstance(options.get("extract"), dict):
            reference = options["extract"].get("function", "")
            options["extract"] = self._importer.import_function(reference)
        if "dir" in parameters:
            options["dir"] = self._directory
        self._resolve_file_options(options)
        return options

    def _resolve_file_options(self, options: dict[str, Any]) -> None:
        """Replace a `schema` filename with its contents, and a `rubric` filename with its path."""
        if isinstance(options.get("schema"), str):
            options["schema"] = read_yaml(self._directory / options["schema"])
        if rubric_path := resolve_rubric_path(options.get("rubric"), self._directory):
            options["rubric"] = rubric_path
