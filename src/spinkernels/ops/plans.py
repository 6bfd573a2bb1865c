"""Remembering plans, for the target in use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakSet

from ..runtime.host import default_target
from ..runtime.plan import Plan, Problem
from ..runtime.repeats import Repeats
from ..simd.target import Target

T = TypeVar("T")

_PLANS_KEPT = 256
_caches: WeakSet[Any] = WeakSet()
_override: Target | None = None
_exported: ContextVar[Target | None] = ContextVar("exported", default=None)


def current_target() -> Target:
    return _exported.get() or _override or default_target()


@contextmanager
def planning_for(target: Target) -> Iterator[None]:
    """Make this thread's planners work for another machine. Nothing can be run meanwhile."""
    token = _exported.set(target)
    try:
        yield
    finally:
        _exported.reset(token)


def plan_for(problem: Problem) -> Plan:
    assert _exported.get() is None, "a plan for another machine would be cached for this one"
    return Plan(problem, current_target())


def plan_cache(function: Callable[..., T]) -> Callable[..., T]:
    """Keep a function's recent results. Arguments' types count, since 1 == 1.0 == True."""
    cached = lru_cache(_PLANS_KEPT, typed=True)(function)
    _caches.add(cached)
    return cached


def new_repeats() -> Repeats:
    _caches.add(repeats := Repeats())
    return repeats


@contextmanager
def using_target(target: Target) -> Iterator[None]:
    """Run every function on another target, or vector width. For tests; not thread-safe."""
    previous = _override
    _switch_to(target)
    try:
        yield
    finally:
        _switch_to(previous)


def _switch_to(target: Target | None) -> None:
    global _override
    _override = target
    for cache in _caches:
        cache.cache_clear()
