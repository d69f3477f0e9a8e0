"""What a forked child must do about the native objects and threads that it inherits."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_Owner = TypeVar("_Owner")
_repairs: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def never_destroy(holder: object) -> None:
    """Keep native destructors from running, even at exit, where they would fail or wait for ever."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


def after_fork(owner: _Owner, repair: Callable[[_Owner], None]) -> None:
    """Call `repair(owner)` in each child that is forked while `owner` lives."""
    _repairs[owner] = repair


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


os.register_at_fork(after_in_child=_repair_all)
