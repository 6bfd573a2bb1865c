"""The builtin that repeats a call counts references and handles exceptions by itself."""

import sys
import weakref
from contextlib import suppress

import numpy as np
import pytest

import spinkernels as sk
from spinkernels.runtime.repeats import CheckedCall, Repeats

X = np.zeros(3)


class Result:
    pass


def repeater(run=lambda *_: True, *, options=(), outputs=1, read=None, out=False, afterwards=None):
    repeats = Repeats()
    readers, allocators = (read,) * (1 + outputs), (Result,) * outputs
    repeats.remember(X.shape, CheckedCall(options, run, readers, allocators, out, None, afterwards))
    return repeats.builtin(lambda *_: "not repeated")


def fail(*_):
    raise LookupError("as planned")


@pytest.mark.parametrize(
    ("remembered", "given", "is_same"),
    [
        ((1000, "a", (2, 3)), (int("1000"), "A".lower(), (*[2, 3],)), True),
        ((np.float32(2),), (np.float32(2),), True),
        ((1,), (1.0,), False),
        ((1,), (True,), False),
        (((4,),), ((4.0,),), False),
        ((1, 2), (1,), False),
        ((np.ones(2),), (np.ones(2),), False),
    ],
)
def test_options_match_in_type_and_value(remembered, given, is_same):
    assert isinstance(repeater(options=remembered)(given, None, X), Result) == is_same


def test_out_must_have_the_remembered_form():
    one, two = repeater(out=True), repeater(out=True, outputs=2)
    pair = (Result(), Result())
    assert one((), pair[0], X) is pair[0]
    assert two((), pair, X) is pair
    for out in (None, pair[0], pair[:1], (*pair, X), list(pair), (X, 12345)):
        assert two((), out, X) == "not repeated"
    assert one((), None, X) == one((), X, X, X) == repeater()((), X, X) == "not repeated"


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("out", [False, True])
@pytest.mark.parametrize(
    "behaviour",
    [
        {},
        {"run": lambda *_: False},
        {"run": fail},
        {"read": lambda x: [x]},
        {"read": lambda x: x if x is X else None},
        {"read": lambda x: x if x is X else fail()},
        {"afterwards": list},
        {"afterwards": fail},
    ],
)
def test_no_reference_is_leaked_or_lost(behaviour, outputs, out):
    repeat = repeater(outputs=outputs, out=out, **behaviour)
    results = tuple(Result() for _ in range(outputs))
    given = (results if outputs > 1 else results[0]) if out else None
    watched = [X, Result, results, *results]

    def counts_after(calls):
        for _ in range(calls):
            with suppress(LookupError):
                repeat((), given, X)
        return list(map(sys.getrefcount, watched))

    assert counts_after(1) == counts_after(50)


@pytest.mark.parametrize("step", ["run", "read", "afterwards"])
def test_an_exception_reaches_the_caller(step):
    with pytest.raises(LookupError, match="as planned"):
        repeater(**{step: fail})((), None, X)


def test_a_result_belongs_to_the_caller_alone():
    result = weakref.ref(repeater()((), None, X))
    assert result() is None


def test_a_shape_that_cannot_be_looked_up():
    def shaped(get):
        return type("Shaped", (), {"shape": property(get)})()

    def interrupt(_):
        raise KeyboardInterrupt

    for x in (None, shaped(fail), shaped(lambda _: [3]), np.zeros(4)):
        assert repeater()((), None, x) == "not repeated"
    with pytest.raises(KeyboardInterrupt):
        repeater()((), None, shaped(interrupt))


def test_calls_can_be_forgotten_while_one_runs():
    repeats = Repeats()
    for outcome in (True, False):

        def run(*_, outcome=outcome):
            repeats.cache_clear()
            return outcome

        repeats.remember(X.shape, CheckedCall((), run, (None, None), (Result,), False, None))
    assert isinstance(repeats.builtin(None)((), None, X), Result)
    assert repeats.builtin(None)((), None, X) is None


def test_only_so_many_calls_are_kept():
    repeats = Repeats()
    for size in range(5000):
        repeats.remember((size,), "call")
    assert repeats.calls((4999,)) == ("call",)
    assert sum(len(repeats.calls((size,))) for size in range(5000)) <= 512
    for _ in range(100):
        repeats.remember((), "call")
    assert len(repeats.calls(())) <= 16


def test_a_shape_of_floats_is_refused_after_the_same_in_integers():
    x = np.ones((2, 4), np.float32)
    for _ in range(2):
        sk.layer_norm(x, (4,))
    with pytest.raises(TypeError, match="normalized_shape"):
        sk.layer_norm(x, (4.0,))
