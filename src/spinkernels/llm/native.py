"""The decoder as one native sequence over one set of buffers.

It follows `Decoder.layer` line by line. Norms and the gate ride on the rounding of a product's
input, and the residual additions on its stores.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..kernels.linear.product import Product
from ..ops.arrays import Array, allocate, spec_of
from ..ops.attention import plan_append, plan_attend, plan_rope
from ..ops.checks import FLOAT32
from ..ops.fuse import Pipeline, fuse, plan_stages
from ..ops.hadamard import HADAMARD
from ..ops.linear import product_problem
from ..ops.norms import RMS_NORM
from ..ops.plans import current_target
from ..ops.stages import Linear, RMSNorm, Stage, SwiGLU, parameters_of
from ..ops.weights import plan_unpack, unpacking_options
from ..runtime.plan import Problem, Spec
from ..runtime.sequence import Group, NativeSequence, Task
from .cache import Cache
from .config import DOWN, FINAL_NORM, GATE_UP, OUTPUT, QKV, TABLE, in_layer
from .decoder import Decoder

# The fewest whole tiles of 8 tokens that every tuning stages. Fewer would need other kernels, which
# take longer to compile than they save.
_FEWEST_KEPT = 40
# Rope's angles are computed for this many positions. The weights push NumPy's code out of the
# caches, so each of its functions costs a token microseconds, however small the arrays are.
_ANGLES_AT_ONCE = 64


def fused_head(decoder: Decoder) -> Pipeline:
    """`Decoder.logits`, for all of a model's `NativeLayers` to share."""
    config, weights = decoder.config, decoder.weights
    norm = RMSNorm(weight=weights[FINAL_NORM], eps=config.eps)
    return fuse(norm, Linear(weight=weights[config.head_name]))


def skippable(tokens: int) -> int:
    """`NativeLayers`'s `skipped`, if only the last of these tokens' results is wanted."""
    return max(tokens - _FEWEST_KEPT, 0)


class NativeLayers:
    """For a fixed number of tokens, and caches of one kind. It serves one caller at a time.

    The first `skipped` tokens get no result: they stop once the last layer has cached them.
    """

    def __init__(
        self,
        decoder: Decoder,
        head: Pipeline,
        cache: Cache,
        tokens: int,
        threads: int,
        skipped: int = 0,
    ) -> None:
        self._decoder, self._tokens, config = decoder, tokens, decoder.config
        self._skipped = skipped
        #: New steps and buffers are for the tokens from this one on. The last layer moves it.
        self._first = 0
        self._buffers: dict[object, Array] = {}
        self._problems: dict[object, Problem] = {}
        self._groups: list[Group] = []
        self._hidden = self._buffer("hidden", config.width)
        self._angles = allocate(Spec((2, tokens, config.head_size // 2), FLOAT32), aligned=True)
        self._cos, self._sin = self._angles
        #: A position, and rope's cosines and sines from there on.
        self._coming_angles = 0, self._angles[:, :0]
        self._ids = np.zeros(tokens, np.int64)
        self._position, self._kept_position = np.zeros((2, 1), np.int64)
        # These stand in for each run's own pages.
        pages = cache.new_pages(config.layers, 1)
        table, self._head = decoder.weights[TABLE], head
        embedding = [self._ids, *table.packed, table.signs]
        options = (*unpacking_options(table), FLOAT32)
        self._add(self._task(plan_unpack, embedding, [self._hidden], *options))
        for index, stand_in in enumerate(pages):
            self._add_layer(index, cache, stand_in)
        if tokens == 1:
            names = {"head": config.head_name.removesuffix(".weight")}
            (self._logits,) = self._add_products(names, [self._hidden], head.stages[:1], adds=False)
        self._sequence = NativeSequence(self._groups, threads, current_target())
        self._page_slots = self._sequence.slots_of(pages)

    def forward(self, ids: Array, cache: Cache, position: int) -> Array:
        """As `Decoder.forward` for one sequence, without skipped tokens, in a reused buffer."""
        cache.reserve(position + self._tokens)
        self._ids[:] = ids[0]
        self._angles[...] = self._angles_from(position)
        self._position[0], self._kept_position[0] = position, position + self._skipped
        self._sequence.run(self._page_slots, cache.addresses)
        return self._hidden

    def logits(self, hidden: Array) -> Any:
        """For rows of `forward`'s result. One token's are always wanted, so it has made them."""
        return self._logits.copy() if self._tokens == 1 else self._head(hidden)

    def _angles_from(self, position: int) -> Array:
        first, known = self._coming_angles
        if not first <= position <= first + known.shape[1] - self._tokens:
            angles = self._decoder.angles(position, max(self._tokens, _ANGLES_AT_ONCE))
            first, known = self._coming_angles = position, np.stack(angles)
        return known[:, position - first : position - first + self._tokens]

    def _add_layer(self, index: int, cache: Cache, pages: Array) -> None:
        config, weights, position = self._decoder.config, self._decoder.weights, self._position

        def norm_weight(name: str) -> Any:
            return weights[in_layer(index, f"{name}.weight")]

        def project(names: Sequence[str], inputs: Sequence[Array], *first: Stage) -> list[Array]:
            named = {name: in_layer(index, name) for name in names}
            return self._add_products(named, inputs, first, adds=names in (OUTPUT, DOWN))

        norm = RMSNorm(weight=norm_weight("input_layernorm"), eps=config.eps)
        projected = project(QKV, [self._hidden], norm)
        q, k, v = (x.reshape(1, self._tokens, -1, config.head_size) for x in projected)
        q, for_q = self._head_steps(q, "q", index, cache)
        k, for_k = self._head_steps(k, "k", index, cache)
        if self._tokens > 1:
            for pair in zip(for_q, for_k, strict=True):
                self._add(*pair)
            for_q = for_k = []
        append = self._task(plan_append, [k, v, position], [pages], pages.size, cache.element)
        self._add(append, first=for_k)
        if index == config.layers - 1:
            self._first, position = self._skipped, self._kept_position
            self._hidden, q = self._hidden[self._first :], q[:, self._first :]
        attended = self._buffer("attended", config.heads * config.head_size)
        attend = self._attention([q, pages, position], attended, cache, config.windows[index])
        self._add(attend, first=for_q)
        project(OUTPUT, [attended])

        norm = RMSNorm(weight=norm_weight("post_attention_layernorm"), eps=config.eps)
        project(DOWN, project(GATE_UP, [self._hidden], norm), SwiGLU())

    def _head_steps(
        self, x: Array, name: str, layer: int, cache: Cache
    ) -> tuple[Array, list[Task]]:
        """What queries or keys go through after their product, and where that leaves them."""
        config, steps, out = self._decoder.config, [], x
        if self._tokens == 1:
            # As preparations, these steps must leave their input as it is.
            out = self._buffer(f"turned {name}", x.size).reshape(x.shape)
        if config.norms_heads:
            weight = self._decoder.weights[in_layer(layer, f"self_attn.{name}_norm.weight")]
            steps.append(self._task(RMS_NORM.planner, [x, weight], [out], config.eps))
            x = out
        steps.append(self._task(plan_rope, [x[0], self._cos, self._sin], [out]))
        if cache.rotation:
            options = -1, "default", False, None, cache.rotation, None
            steps.append(self._task(HADAMARD.planner, [out, None], [out], *options))
        return out, steps

    def _attention(self, inputs: list[Array], out: Array, cache: Cache, window: int) -> Task:
        may_share = self._tokens == 1
        options = cache.config.kv_heads, cache.element, window, may_share
        task = self._task(plan_attend, inputs, [out], *options)
        if tiles := task.problem.outputs.get("tiles"):
            states = self._buffer("tiles", tiles.size, tiles.dtype)
            # Each tile counts its finished strands from zero.
            states.fill(0)
            task = Task(task.problem, [*inputs, out, states])
        return task

    def _add_products(
        self, names: dict[str, str], inputs: Sequence[Array], first: Sequence[Stage], *, adds: bool
    ) -> list[Array]:
        """Round the input once, and multiply it by each weight. With `adds`, into the residual."""
        weights, results, tasks = self._decoder.weights, [], []
        matrices = [weights[f"{name}.weight"] for name in names.values()]
        stages = [*first, Linear(weight=matrices[0])]
        operands = [*inputs, *(array for s in stages for array in parameters_of(s).values())]
        key = (*names, matrices[0].basis, self._first)
        problem = self._problem(key, plan_stages, stages, *map(_spec, operands))
        records = self._buffer("records", problem.outputs["out"].shape[-1], np.dtype(np.uint8))
        rounding = Task(problem, [*operands, records])
        for (kind, name), w in zip(names.items(), matrices, strict=True):
            bias = weights.get(f"{name}.bias")
            results.append(self._hidden if adds else self._buffer(kind, len(w)))
            options = (len(records),), len(w), w.basis.columns, w.bits, FLOAT32, _spec(bias), adds
            problem = self._problem(options, product_problem, *options, self._decoder.nbytes)
            kernel, task = problem.kernel, Task(problem, [records, *w.packed, bias, results[-1]])
            assert isinstance(kernel, Product)
            streamed = task._replace(stream=w.packed.codes, parts=kernel.panels)
            tasks.append(task if kernel.staged else streamed)
        self._add(*tasks, first=[rounding])
        return results

    def _add(self, *tasks: Task, first: Sequence[Task] = ()) -> None:
        """For one token, each thread repeats the steps in `first`, which is faster than waiting."""
        if self._tokens == 1:
            self._groups.append(Group(tasks, first))
        else:
            self._groups += [*(Group([step]) for step in first), Group(tasks)]

    def _task(
        self,
        planner: Callable[..., Problem],
        inputs: Sequence[Array | None],
        outputs: Sequence[Array],
        *options: object,
    ) -> Task:
        arguments = (*map(_spec, inputs), *options)
        return Task(self._problem((planner, arguments), planner, *arguments), [*inputs, *outputs])

    def _problem(self, key: object, planner: Callable[..., Problem], *arguments: Any) -> Problem:
        """The layers are alike, so each problem is planned once."""
        if key not in self._problems:
            self._problems[key] = planner(*arguments)
        return self._problems[key]

    def _buffer(self, name: str, width: int, dtype: np.dtype[Any] = FLOAT32) -> Array:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = allocate(Spec((self._tokens, width), dtype), aligned=True)
        return self._buffers[name, width][self._first :]


def _spec(array: Array | None) -> Spec | None:
    return None if array is None else spec_of(array)
