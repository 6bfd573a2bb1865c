"""The decoder as one native sequence over one set of buffers.

It follows `Decoder.layer` line by line. Norms and the gate ride on the rounding of a product's
input, and the residual additions on its stores.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.linear.layout import token_bytes
from ..kernels.linear.product import Product
from ..ops.arrays import Array, allocate, spec_of
from ..ops.attention import plan_append, plan_attend, plan_rope
from ..ops.checks import FLOAT32, DType
from ..ops.fuse import Pipeline, fuse, plan_stages
from ..ops.hadamard import HADAMARD
from ..ops.linear import product_problem
from ..ops.logits import add_to_columns
from ..ops.norms import RMS_NORM
from ..ops.plans import current_target
from ..ops.stages import Linear, RMSNorm, Stage, SwiGLU, parameters_of
from ..ops.weights import plan_unpack, unpacking_options
from ..runtime.plan import Problem, Spec
from ..runtime.sequence import NativeSequence, SizedStep
from ..runtime.wiring import Group, Task, Wiring
from .cache import Cache
from .config import DOWN, FINAL_NORM, GATE_UP, OUTPUT, QKV, TABLE, Config, in_layer
from .decoder import Decoder
from .memory import zeros_end_to_end
from .refinement import refinement_of

# A prompt goes through in blocks of this many tokens, whose buffers stay in the caches.
_BLOCK = 128
# In a wider model, moving tokens between cores costs little beside the products.
_WIDEST_SPLIT_BY_TOKENS = 1024
# The fewest whole tiles of 8 tokens that every tuning stages. Fewer would need other kernels, which
# take longer to compile than they save.
_FEWEST_KEPT = 40
# Rope's angles are computed for this many positions. The weights push NumPy's code out of the
# caches, so each of its functions costs a token microseconds, however small the arrays are.
_ANGLES_AT_ONCE = 64
_SEQUENCES_KEPT = 8


def fused_head(decoder: Decoder) -> list[Pipeline]:
    """The products of `Decoder.logits`, for all of a model's `NativeLayers` to share."""
    weights = decoder.weights
    norm = RMSNorm(weight=weights[FINAL_NORM], eps=decoder.config.eps)
    return [fuse(norm, Linear(weight=weights[f"{name}.weight"])) for name in decoder.head_products]


def most_tokens(config: Config, threads: int) -> int:
    """In one run. With two blocks, each of two threads keeps its own tokens from step to step."""
    return _BLOCK * (2 if threads > 1 and config.width <= _WIDEST_SPLIT_BY_TOKENS else 1)


def skippable(tokens: int) -> int:
    """If only the last token's result is wanted, so many stop once the last layer caches them."""
    return max(tokens - _FEWEST_KEPT, 0)


class _Planner(NamedTuple):
    """A step for any number of tokens. `plan` takes the specs of `per_token`, and then `rest`."""

    plan: Callable[..., Problem]
    #: For one token.
    per_token: tuple[Spec, ...]
    rest: tuple[Any, ...]
    #: Whether skipped tokens have stopped by then.
    is_late: bool

    def step(self, tokens: int, skipped: int) -> SizedStep:
        count = tokens - skipped if self.is_late else tokens
        specs = (Spec((count, *shape), dtype) for shape, dtype in self.per_token)
        problem = self.plan(*specs, *self.rest)
        if isinstance(problem.kernel, Product) and not problem.kernel.staged:
            return SizedStep(problem, parts=problem.kernel.panels)
        return SizedStep(problem)


class NativeLayers:
    """For caches of one kind, and either exactly one token or from two up to `room` of them.

    It serves one caller at a time.
    """

    def __init__(
        self, decoder: Decoder, head: Sequence[Pipeline], cache: Cache, room: int, threads: int
    ) -> None:
        self._decoder, self._room, self._threads, config = decoder, room, threads, decoder.config
        self._buffers: dict[object, Array] = {}
        #: For each step, what tells it from the others, and its number.
        self._steps: dict[object, int] = {}
        self._planners: list[_Planner] = []
        self._groups: list[Group] = []
        self._sequences: dict[tuple[int, int], NativeSequence] = {}
        #: The views that late steps use from the first kept token on. Until then it is empty.
        self._kept: Sequence[Array] = ()
        self._hidden = self._buffer("hidden", config.width)
        self._angles = allocate(Spec((2, room, config.head_size // 2), FLOAT32), aligned=True)
        self._cos, self._sin = self._angles
        #: A position, and rope's cosines and sines from there on.
        self._coming_angles = 0, self._angles[:, :0]
        self._ids, self._refinement_rows = np.zeros((2, room), np.int64)
        self._position, self._kept_position = np.zeros((2, 1), np.int64)
        # These stand in for each run's own pages.
        pages = zeros_end_to_end(cache.layer_bytes(1))
        self._head = head
        self._add_lookup(TABLE, self._ids, adds=False)
        if decoder.is_refined:
            self._add_lookup(refinement_of(TABLE), self._refinement_rows, adds=True)
        for index, stand_in in enumerate(pages):
            self._add_layer(index, cache, stand_in)
        if room == 1:
            names, norm = {name: name for name in decoder.head_products}, head[0].stages[:1]
            self._logits = self._add_products(names, [self._hidden], norm, adds=False)
        self.wiring = Wiring(self._groups, threads)
        self._page_slots = np.array([self.wiring.slots_of(stand_in) for stand_in in pages])

    def forward(self, ids: Array, cache: Cache, position: int, *, last_only: bool = False) -> Array:
        """As `Decoder.forward` for one sequence, in a reused buffer."""
        tokens, skipped = ids.size, skippable(ids.size) if last_only else 0
        sequence = self.sequence(tokens, skipped)
        cache.reserve(position + tokens)
        self._ids[:tokens] = ids[0]
        if self._decoder.is_refined:
            self._refinement_rows[:tokens] = self._decoder.refinement_rows[ids[0]]
        self._angles[:, :tokens] = self._angles_from(position, tokens)
        self._position[0], self._kept_position[0] = position, position + skipped
        sequence.run(self._page_slots, cache.addresses)
        return self._hidden[skipped:tokens]

    def write_logits(self, hidden: Array, out: Array) -> None:
        """For rows of `forward`'s result. One token's are always wanted, so it has made them."""
        if self._room == 1:
            logits, *finer = self._logits
        else:
            logits = self._head[0](hidden, out=out)
            finer = [product(hidden) for product in self._head[1:]]
        if finer:
            add_to_columns(logits, self._decoder.refined_ids, finer[0], out)
        elif logits is not out:
            out[...] = logits

    def sequence(self, tokens: int, skipped: int) -> NativeSequence:
        sequence = self._sequences.pop((tokens, skipped), None)
        if sequence is None:
            steps = [planner.step(tokens, skipped) for planner in self._planners]
            shifts = [(view, skipped * view.strides[0]) for view in self._kept]
            sequence = NativeSequence(
                self.wiring, steps, current_target(), shifts, splits_each_task=tokens > _BLOCK
            )
            if len(self._sequences) >= _SEQUENCES_KEPT:
                del self._sequences[next(iter(self._sequences))]
        self._sequences[tokens, skipped] = sequence
        return sequence

    def _angles_from(self, position: int, tokens: int) -> Array:
        first, known = self._coming_angles
        if not first <= position <= first + known.shape[1] - tokens:
            angles = self._decoder.angles(position, max(tokens, _ANGLES_AT_ONCE))
            first, known = self._coming_angles = position, np.stack(angles)
        return known[:, position - first : position - first + tokens]

    def _add_lookup(self, name: str, rows: Array, *, adds: bool) -> None:
        table = self._decoder.weights[name]
        packed, options = [*table.packed, table.signs], (*unpacking_options(table), FLOAT32, adds)
        self._add(self._task(plan_unpack, [rows], packed, self._hidden, *options))

    def _add_layer(self, index: int, cache: Cache, pages: Array) -> None:
        config, weights, position = self._decoder.config, self._decoder.weights, self._position

        def norm_weight(name: str) -> Any:
            return weights[in_layer(index, f"{name}.weight")]

        def project(names: Sequence[str], inputs: Sequence[Array], *first: Stage) -> list[Array]:
            named = {name: in_layer(index, name) for name in names}
            return self._add_products(named, inputs, first, adds=names in (OUTPUT, DOWN))

        norm = RMSNorm(weight=norm_weight("input_layernorm"), eps=config.eps)
        projected = project(QKV, [self._hidden], norm)
        q, k, v = (x.reshape(self._room, -1, config.head_size) for x in projected)
        q, for_q = self._head_steps(q, "q", index, cache)
        k, for_k = self._head_steps(k, "k", index, cache)
        if self._room > 1:
            for pair in zip(for_q, for_k, strict=True):
                self._add(*pair)
            for_q = for_k = []
        element = cache.elements[index]
        append = self._task(_plan_append, [k, v], [position], pages, pages.size, element)
        self._add(append, first=for_k)
        if index == config.layers - 1 and self._room > 1:
            # New views, since the earlier steps' must not be shifted along with them.
            self._kept = self._hidden, q = self._hidden.view(), q.view()
            position = self._kept_position
        attended = self._buffer("attended", config.heads * config.head_size)
        attend = self._attention(q, [pages, position], attended, element, config.windows[index])
        self._add(attend, first=for_q)
        project(OUTPUT, [attended])

        norm = RMSNorm(weight=norm_weight("post_attention_layernorm"), eps=config.eps)
        project(DOWN, project(GATE_UP, [self._hidden], norm), SwiGLU())

    def _head_steps(
        self, x: Array, name: str, layer: int, cache: Cache
    ) -> tuple[Array, list[Task]]:
        """What queries or keys go through after their product, and where that leaves them."""
        config, steps, out = self._decoder.config, [], x
        if self._room == 1:
            # As preparations, these steps must leave their input as it is.
            out = self._buffer(f"turned {name}", x.size).reshape(x.shape)
        if config.norms_heads:
            weight = self._decoder.weights[in_layer(layer, f"self_attn.{name}_norm.weight")]
            steps.append(self._task(RMS_NORM.planner, [x], [weight], out, config.eps))
            x = out
        steps.append(self._task(plan_rope, [x, self._cos, self._sin], [], out))
        if block := cache.rotation(layer):
            options = -1, "default", False, None, block, None
            steps.append(self._task(HADAMARD.planner, [out], [None], out, *options))
        return out, steps

    def _attention(
        self, q: Array, shared: Sequence[Array], out: Array, element: str, window: int
    ) -> Task:
        options = self._decoder.config.kv_heads, element, window, self._threads
        task = self._task(_plan_attend, [q], shared, out, *options)
        if self._room > 1:
            return task
        if tiles := self._planners[task.step].step(1, 0).problem.outputs.get("tiles"):
            states = self._buffer("tiles", tiles.size, tiles.dtype)
            # Each tile counts its finished strands from zero.
            states.fill(0)
            task = task._replace(outputs=[out, states])
        return task

    def _add_products(
        self, names: dict[str, str], inputs: Sequence[Array], first: Sequence[Stage], *, adds: bool
    ) -> list[Array]:
        """Round the input once, and multiply it by each weight. With `adds`, into the residual."""
        weights, results, tasks = self._decoder.weights, [], []
        matrices = [weights[f"{name}.weight"] for name in names.values()]
        basis, stages = matrices[0].basis, [*first, Linear(weight=matrices[0])]
        parameters = [array for stage in stages for array in parameters_of(stage).values()]
        record_bytes = token_bytes(basis.columns, current_target().features)
        records = self._buffer("records", record_bytes, np.dtype(np.uint8))
        key = *names, basis
        step = self._step(_plan_rounding, inputs, *map(_spec, parameters), stages, key=key)
        rounding = Task(step, [*inputs, *parameters], [records])
        for (kind, name), w in zip(names.items(), matrices, strict=True):
            bias = weights.get(f"{name}.bias")
            results.append(self._hidden if adds else self._buffer(kind, len(w)))
            options = len(w), w.basis.columns, w.bits, FLOAT32, _spec(bias), adds
            step = self._step(_plan_product, [records], *options, self._decoder.nbytes, _BLOCK)
            tasks.append(Task(step, [records, *w.packed, bias], results[-1:], w.packed.codes))
        self._add(*tasks, first=[rounding])
        return results

    def _add(self, *tasks: Task, first: Sequence[Task] = ()) -> None:
        """For one token, each thread repeats the steps in `first`, which is faster than waiting."""
        if self._room == 1:
            self._groups.append(Group(tasks, first))
        else:
            self._groups += [*(Group([step]) for step in first), Group(tasks)]

    def _task(
        self,
        plan: Callable[..., Problem],
        per_token: Sequence[Array],
        shared: Sequence[Array | None],
        out: Array,
        *options: object,
    ) -> Task:
        step = self._step(plan, per_token, *map(_spec, shared), *options)
        return Task(step, [*per_token, *shared], [out])

    def _step(
        self, plan: Callable[..., Problem], per_token: Sequence[Array], *rest: Any, key: Any = None
    ) -> int:
        """The layers are alike, so they share their steps. `key` stands in for `rest` in that."""
        specs = tuple(Spec(x.shape[1:], x.dtype) for x in per_token)
        planner = _Planner(plan, specs, rest, is_late=bool(self._kept))
        number = self._steps.setdefault(planner._replace(rest=key or rest), len(self._planners))
        if number == len(self._planners):
            self._planners.append(planner)
        return number

    def _buffer(self, name: str, width: int, dtype: DType = FLOAT32) -> Array:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = allocate(Spec((self._room, width), dtype), aligned=True)
        return self._buffers[name, width]


def _spec(array: Array | None) -> Spec | None:
    return None if array is None else spec_of(array)


def _one_sequence(x: Spec) -> Spec:
    return Spec((1, *x.shape), x.dtype)


def _plan_append(k: Spec, v: Spec, *rest: Any) -> Problem:
    return plan_append(_one_sequence(k), _one_sequence(v), *rest)


def _plan_attend(q: Spec, *rest: Any) -> Problem:
    return plan_attend(_one_sequence(q), *rest)


def _plan_rounding(*specs_and_stages: Any) -> Problem:
    return plan_stages(specs_and_stages[-1], *specs_and_stages[:-1])


def _plan_product(records: Spec, *rest: Any) -> Problem:
    return product_problem(records.shape[:-1], *rest)
