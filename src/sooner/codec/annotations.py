"""Reading annotations, including those that resolve late or only for a type checker."""

import ast
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

if sys.version_info >= (3, 14):  # an annotation may name what is not defined yet
    from annotationlib import Format, get_annotations

    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _annotations_of = partial(get_annotations, format=Format.FORWARDREF)
else:
    signature_of = inspect.signature
    _annotations_of = inspect.get_annotations


class Namespace:
    """The names that the annotations of a function or a class can use."""

    def __init__(self, module: dict[str, Any], local: Mapping[str, Any]) -> None:
        self._module = module
        self._local = dict(local)

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> "Namespace":
        """Collect a function's globals, and any classes local to the function that encloses it.

        Those classes are read from the stack, so call this while the function is being declared.
        """
        function = inspect.unwrap(getattr(function, "func", function))  # `func` unwraps a `partial`
        local: dict[str, Any] = {}
        if "<locals>" in getattr(function, "__qualname__", "") and inspect.isfunction(function):
            frame: FrameType | None = sys._getframe()
            while frame and function.__code__ not in frame.f_code.co_consts:
                frame = frame.f_back
            names = frame.f_locals.items() if frame else ()
            local = {name: value for name, value in names if issubclass(type(value), type)}
        return cls(getattr(function, "__globals__", {}), local)

    def resolve(self, annotation: Any, *, importing: bool = True) -> Any:
        """Evaluate an annotation. Whatever cannot be found is `Any`.

        With `importing`, a missing name is sought in the module's `if TYPE_CHECKING:` imports.
        """
        if annotation is inspect.Parameter.empty:
            return Any
        holder, local = SimpleNamespace(__annotations__={"it": annotation}), dict(self._local)
        while True:
            try:
                return typing.get_type_hints(holder, self._module, local, include_extras=True)["it"]
            except NameError as error:
                if not importing or error.name is None or error.name in local:
                    return Any
                local[error.name] = self._import(error.name)
            except (AttributeError, SyntaxError, TypeError):
                return Any

    def _import(self, name: str) -> Any:
        for statement in _type_checking_imports(self._module):
            statement.names = [
                alias
                for alias in statement.names
                if (alias.asname or alias.name.partition(".")[0]) == name
            ]
            names = {key: self._module.get(key) for key in ("__name__", "__package__", "__spec__")}
            if statement.names:
                with suppress(ImportError):  # the module may exist only for type checkers
                    exec(compile(ast.Module([statement], []), "<annotation>", "exec"), names)
                    return names[name]
        return getattr(typing, name, Any)  # with no source to read, try `typing`'s names


def field_types(owner: type) -> dict[str, Any]:
    """Resolve a class's annotations, each in the module of the base that declares it."""
    types: dict[str, Any] = {}
    for base in reversed(owner.__mro__):
        module = getattr(sys.modules.get(base.__module__), "__dict__", {})
        nested = {name: value for name, value in vars(base).items() if isinstance(value, type)}
        parameters = {each.__name__: each for each in getattr(base, "__type_params__", ())}
        scope = Namespace(module, {base.__name__: base} | nested | parameters)
        types |= {name: scope.resolve(each) for name, each in _annotations_of(base).items()}
    return types


def _type_checking_imports(module: Mapping[str, Any]) -> Iterator[ast.Import | ast.ImportFrom]:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module["__name__"]]))
    except (KeyError, OSError, SyntaxError, TypeError):
        return
    for block in tree.body:
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            yield from (n for n in ast.walk(block) if isinstance(n, ast.Import | ast.ImportFrom))
