"""Users' functions and objects in code that `torch.compile` traces.

Traced code cannot ask what a function defined there has captured, nor insist on one very function.
Both take the compiler's private records of values, and every use of those is here.
"""

import copyreg
import dis
from dataclasses import is_dataclass
from enum import Enum
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

CONSTANTS = (str, bytes, range, Enum, type, ModuleType, torch.dtype, torch.device)
_PLAIN = (type(None), bool, int, float, Tensor, torch.nn.Parameter)

# A graph refers to these by their place, and nothing says when it has been dropped.
_kept: list[Any] = []


def open_up(value: Any) -> tuple[int | None, Any]:
    """Returns one of three pairs, for a value in traced code.

    `(key, parts)`: `function(key, *parts)` is a function that does the same.
    `(key, None)`: the graph will run for this very value alone, which is `pinned(key)`.
    `(None, None)`: it is a dataclass or is made in the traced code, so its attributes define it.
    """
    from torch._dynamo.comptime import comptime

    if not torch.compiler.is_compiling():  # the graph has broken on the way here
        _kept.append(value)
        return len(_kept) - 1, None
    key, parts, from_outside = None, None, False
    comptime(_look)
    if from_outside:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = value.__defaults__, value.__kwdefaults__, *cells
    return key, parts


def attribute_names(value: Any) -> list[str]:
    """Returns those of an object in traced code, where `__dict__` cannot be relied on."""
    older, assigned = _names(value)
    return [*[name for name in older if hasattr(value, name) and name not in assigned], *assigned]


def assigned_names(value: Any) -> tuple[str, ...]:
    """Returns the attributes that traced code has set, which happens only after its graph runs."""
    return _names(value)[1]


def _names(value: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    from torch._dynamo.comptime import comptime

    older: tuple[str, ...] = ()
    assigned: tuple[str, ...] = ()
    comptime(_look_at_attributes)
    return older, assigned


def pinned(key: int) -> Any:
    return _kept[key]


def function(key: int, defaults: Any, keyword_defaults: Any, *captured: Any) -> FunctionType:
    code, scope = _kept[key]
    made = FunctionType(code, scope, None, defaults, tuple(map(CellType, captured)))
    made.__kwdefaults__ = keyword_defaults
    return made


def _look(context: Any) -> None:
    """Runs while `open_up` is being traced, and sets its variables."""
    from torch._dynamo import variables
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    names, constant = tracer.symbolic_locals, variables.ConstantVariable.create
    record = names["value"].realize()
    if isinstance(record, variables.NestedUserFunctionVariable):
        closure: Any = record.closure
        cells = closure.items if closure else ()
        defaults = [part or constant(None) for part in (record.defaults, record.kwdefaults)]
        captured = map(tracer.output.side_effects.load_cell, cells)
        names["parts"] = variables.TupleVariable([*defaults, *captured])
        keep = record.get_code(), record.get_globals()
    else:
        is_object = isinstance(record, variables.UserDefinedObjectVariable)
        if isinstance(record, variables.functions.WrapperUserFunctionVariable):
            keep = record.wrapper_obj  # as `functools.cache` makes
        else:
            keep = record.value if is_object else record.as_python_constant()
        if is_object and (is_dataclass(keep) or _is_new(record)):
            return
        if isinstance(record, variables.UserFunctionVariable) and _can_be_copied(keep):
            names["from_outside"] = constant(True)
            keep = keep.__code__, keep.__globals__
            if record.source is not None:
                scope = AttrSource(record.source, "__globals__")
                install_guard(scope.make_guard(GuardBuilder.ID_MATCH))
        elif record.source is not None:
            install_guard(record.source.make_guard(GuardBuilder.ID_MATCH))
    _kept.append(keep)
    names["key"] = constant(len(_kept) - 1)


def _look_at_attributes(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable, DeletedVariable

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    record = tracer.symbolic_locals["value"].realize()
    stored = tracer.output.side_effects.store_attr_mutations.get(record, {})
    names = [name for name, part in stored.items() if not isinstance(part, DeletedVariable)]
    real = getattr(record, "value", None)
    slots = copyreg._slotnames(type(real))  # type: ignore[attr-defined]
    older = *slots, *getattr(real, "__dict__", ())
    tracer.symbolic_locals["older"] = ConstantVariable.create(older)
    tracer.symbolic_locals["assigned"] = ConstantVariable.create(tuple(names))


def _is_new(record: Any) -> bool:
    return type(record.mutation_type).__name__ == "AttributeMutationNew"


def _can_be_copied(value: Any, *enclosing: FunctionType) -> bool:
    """Returns whether it is a closure whose copy would behave as it does.

    That is so if it captures only tensors, expressions and what cannot change.
    """
    if not isinstance(value, FunctionType) or value in enclosing or _rebinds(value.__code__):
        return False
    if "<" not in value.__qualname__:  # it was defined once, so it may be known by its identity
        return False
    try:
        held = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # a variable that has no value yet
        return False
    held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return all(_is_plain(part, value, *enclosing) for part in held)


def _is_plain(value: Any, *enclosing: FunctionType) -> bool:
    if type(value) is tuple:
        return all(_is_plain(item, *enclosing) for item in value)
    if isinstance(value, FunctionType):
        return value.__closure__ is None or _can_be_copied(value, *enclosing)
    if is_dataclass(value) and type(value).__module__ == "funcmla.core.mods":
        return True
    return type(value) in _PLAIN or isinstance(value, CONSTANTS) or hasattr(value, "_named")


def _rebinds(code: CodeType) -> bool:
    """Returns whether it may assign to a `nonlocal` variable."""
    stores = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return not stores.isdisjoint(code.co_freevars) or any(map(_rebinds, inner))
