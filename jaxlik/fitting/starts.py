"""Where the solver starts: from the density's own rule, or from a few generic guesses."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.data.binding import Inputs
from jaxlik.data.copies import opened
from jaxlik.data.dataset import Part
from jaxlik.engine import linalg
from jaxlik.engine.arrays import Array, members_of, namespace, put, record, take
from jaxlik.engine.passes.problem import Members
from jaxlik.fitting.batch import Batch, Init
from jaxlik.fitting.layout import Reading
from jaxlik.fitting.objective import Coordinates, TiledData, Whitening
from jaxlik.model.density import arguments_of, call
from jaxlik.model.links import Covariance, Elementwise, Link, Ordered, Shape

_SAMPLE = 2048  # rows of each source that a start looks at
_SORTED = 80  # about this many of them give quartiles
_RIDGE = 1e-7
_GOLDEN = (5**0.5 - 1) / 2


class _Slot(NamedTuple):
    """What a start needs to know of one parameter."""

    name: str
    link: Link
    shape: Shape
    start: int
    stop: int
    design: int | None
    is_product: bool  # a vector that is used only as `x @ beta`


class _Recipe(NamedTuple):
    """All that the starts of a model depend on, besides arrays."""

    slots: tuple[_Slot, ...]
    size: int
    reading: Reading
    rule: Callable[..., Any] | None  # the density's own
    is_portable: bool
    shapes: tuple[tuple[str, Shape], ...]
    picks: int | None  # how many rows of each source to look at; None for all, as they are
    unset: tuple[str, ...] | None  # the parameters that get generic guesses, if those are wanted
    regresses: bool  # whether those include least-squares fits, which save passes


def _picker(part: Part, size: int | None) -> Callable[[Array], Array]:
    """A function that draws (sources or 1, size, ...) evenly from the rows that count."""
    xp = namespace(part.lengths)
    if size is None:
        return lambda x: x.reshape(len(part.lengths), part.longest, *x.shape[2:]) if part.is_ragged else x
    # The irregular offsets keep the sample from falling in step with a pattern in the rows.
    shares = (np.arange(size) + (0.5 + np.arange(size) * _GOLDEN) % 1) / size
    if part.count is None and part.weight is None:
        if not part.is_ragged:
            return lambda x: xp.take(x, (shares * part.longest).astype(int), axis=1)
        index = (xp.cumsum(part.lengths) - part.lengths)[:, None] + (shares * part.lengths[:, None]).astype(int)
        return lambda x: xp.take(x[0], index, axis=0, mode="clip")
    mass: Any = (1.0 if part.count is None else part.count) * (1.0 if part.weight is None else part.weight)
    totals = part.total(mass) if part.is_ragged else mass.sum(axis=1)
    index = xp.searchsorted(xp.cumsum(mass), (xp.cumsum(totals) - totals)[:, None] + shares * totals[:, None], "right")
    index = xp.minimum(index, mass.size - 1) % mass.shape[1]
    return lambda x: x[0][index] if len(x) == 1 else x[xp.arange(len(x))[:, None], index]


class GivenStart(NamedTuple):
    beta: Array  # (m or 1, P)

    def candidates(self, source: Array, members: Members, coordinates: Coordinates) -> Array:
        return coordinates.phi(namespace(source).broadcast_to(self.beta, (len(source), self.beta.shape[1])))[None]


@record(static="recipe")
class Starts:
    """Guesses at θ, each (sources, P), from a sample of each source's rows."""

    recipe: _Recipe
    inputs: Inputs
    whitening: Whitening
    fixed: dict[str, Any]  # the values that the density's rule names
    init: Mapping[str, Init]
    ruled: Array = None  # the rule's guess, if the host has made it

    @classmethod
    def of(cls, tiled: TiledData, batch: Batch, *, by_rule: bool, generic: bool) -> "Starts":
        """The density's own start if it is wanted and there is one; and the generic ones if wanted, or else."""
        layout, part, model = batch.layout, tiled.inputs.part, batch.layout.model
        rule, is_even = model.density.start if by_rule else None, part.is_even and part.count is part.weight is None
        slots = tuple(
            _Slot(
                name,
                one.link,
                one.shape,
                where.start,
                where.stop,
                layout.blocks[name].design,
                name in layout.traced.products,
            )
            for (name, one), where in zip(model.parameters.items(), layout.slices.values())
            if name in layout.blocks
        )
        declared = model.parameters | {name: one.declared for name, one in model.fixed.items() if one.declared}
        picks = min(part.longest if part.count is None else max(part.longest, int(tiled.inputs.sizes.max())), _SAMPLE)
        unset = tuple(one.name for one in slots if one.name not in batch.init or _is_partial(batch.init[one.name]))
        recipe = _Recipe(
            slots,
            layout.size,
            layout.reading,
            rule,
            model.density.portable,
            tuple((name, one.shape) for name, one in declared.items()),
            None if not model.density.rowwise or (is_even and part.longest <= _SAMPLE) else picks,
            unset if generic or rule is None else None,
            not tiled.batch.is_small,
        )
        fixed = {name: one.argument() for name, one in model.fixed.items() if rule and name in arguments_of(rule)}
        starts = cls(recipe, tiled.inputs, tiled.whitening, fixed, dict(batch.init))
        if rule is None or model.density.portable or not batch.backend.is_resident:
            return starts
        # A rule that needs NumPy runs on the host, on the sample alone.
        bare = replace(starts, recipe=recipe._replace(rule=None), fixed={})
        inputs, whitening = jax.tree.map(np.array, batch.backend.fetch(_sampled, replace(bare, init={})))
        return replace(bare, ruled=cls(recipe._replace(picks=None), inputs, whitening, fixed, {})._by_rule())

    def candidates(self, source: Array, members: Members, coordinates: Coordinates) -> Array:
        """(C, m, P): the free coordinates that come closest to each guess."""
        xp = namespace(source)
        guesses = [] if self.ruled is None else [self.ruled]
        guesses += [] if self.recipe.rule is None else [self._by_rule()]
        found = []
        for theta in [*guesses, *self._generic()]:
            theta = self._with_init(members_of(theta, source), source)
            theta = theta if members.origin is None else theta - members.origin
            phi = linalg.apply(None if members.basis is None else linalg.transpose(members.basis), theta)
            found.append(xp.where(coordinates.is_free, phi, 0.0))
        return xp.stack(found)

    @cached_property
    def _inputs(self) -> Inputs:
        return opened(self.inputs)

    @cached_property
    def _pick(self) -> Callable[[Array], Array]:
        return _picker(self._inputs.part, self.recipe.picks)

    @cached_property
    def _slots(self) -> dict[str, _Slot]:
        return {one.name: one for one in self.recipe.slots}

    @property
    def _sources(self) -> int:
        return len(self._inputs.part.lengths)

    @property
    def _xp(self) -> Any:
        return namespace(self._inputs.part.lengths)

    def _column(self, name: str) -> Array:
        values = self._pick(self._inputs.columns[name])
        return self._xp.broadcast_to(values, (self._sources, *values.shape[1:]))

    @cached_property
    def _regressors(self) -> list[tuple[Array, Array]]:
        """For each design, its whitened sample W, (sources or 1, p, s), and (WWᵀ/s)⁻¹, or None for the identity."""
        xp, found = self._xp, []
        for columns, triangle in zip(self.recipe.reading.sample(self._inputs).designs, self.whitening.triangles):
            x, identity = xp.stack(xp.broadcast_arrays(*map(self._pick, columns)), axis=1), np.eye(len(columns))
            white = linalg.transpose(linalg.pseudo_invert(triangle)) @ xp.where(xp.isfinite(x), x, 0.0)
            gram = white @ linalg.transpose(white) / x.shape[2]
            found.append((white, None if xp is np and np.abs(gram - identity).max() < 1e-12 else _inverse(gram)))
        return found

    def _offset(self, name: str) -> Array:
        return self._pick(self._inputs.offsets[name]) if name in self._inputs.offsets else None

    def _fit(self, name: str, values: Array, *, net_of_offset: bool = True) -> Array:
        """(sources, width): the coordinates of one local value that come closest to (sources, s or 1) values."""
        offset, design = self._offset(name) if net_of_offset else None, self._slots[name].design
        values = self._xp.broadcast_to(values, (self._sources, values.shape[1]))
        if design is None:
            return values.mean(axis=1, keepdims=True)
        white, inverse = self._regressors[design]
        moments = values * white.mean(axis=2) if values.shape[1] == 1 else linalg.apply(white, values) / white.shape[2]
        if offset is not None:
            moments = moments - (white @ offset[:, :, None])[:, :, 0] / white.shape[2]
        return linalg.apply(inverse, moments)

    def _regress(self, name: str, values: Array) -> Array:
        slot, offset = self._slots.get(name), self._offset(name)
        if slot is None or slot.design is None or slot.is_product:
            level = values.mean(axis=1, keepdims=True) if offset is None else offset
            return level if self.recipe.is_portable else np.broadcast_to(level, values.shape)
        fitted = linalg.apply(linalg.transpose(self._regressors[slot.design][0]), self._fit(name, values))
        return fitted if offset is None else fitted + offset

    def _theta(self, local: Mapping[str, Array]) -> Array:
        """From some parameters' link-scale values, (sources, s or 1, size). The other coordinates are 0."""
        parts = [
            self._fit(slot.name, local[slot.name][:, :, j])
            if slot.name in local
            else self._xp.zeros((self._sources, slot.stop - slot.start))
            for slot in self.recipe.slots
            for j in range(local[slot.name].shape[2] if slot.name in local else 1)
        ]
        return self._xp.concatenate(parts, axis=1)

    def _by_rule(self) -> Array:
        """The density's own start. Where that says nothing, a coordinate is 0."""
        xp, rule, local = self._xp, self.recipe.rule, {}
        assert rule is not None
        values = {"shapes": dict(self.recipe.shapes)} | self.fixed
        values |= {name: self._column(name) for name in self._inputs.columns if name in arguments_of(rule)}
        guesses = call(rule, values | {"regress": self._regress}, self._column(self.recipe.reading.response))
        for name, link, shape, *_ in (one for one in self.recipe.slots if one.name in guesses):
            natural = xp.asarray(guesses[name], float)
            if natural.ndim > len(shape) > 0 and natural.shape[-1] != shape[-1]:
                natural = xp.full(shape, np.nan)  # the sample lacks the response's last level
            free = link.to_free(xp.broadcast_to(natural, np.broadcast_shapes(natural.shape, shape)), shape)
            local[name] = free if free.ndim == 3 else xp.broadcast_to(free, (self._sources, link.size(shape)))[:, None]
        products = {name: local.pop(name) for name in list(local) if self._slots[name].is_product}
        theta = self._theta(local)
        for slot in map(self._slots.__getitem__, products):
            vector = linalg.apply(self.whitening.triangles[slot.design], products[slot.name].mean(axis=1))  # type: ignore[index]
            theta = put(theta, np.s_[:, slot.start : slot.stop], vector)
        return theta

    def _generic(self) -> Iterator[Array]:
        """Reals at 0 or the response's median; positives at 1, or at a robust or the plain spread of the response.

        A real may be the log of a mean. If there are only a few positives, one is often a scale, so each is also tried
        alone: at the response's mean, or beside a location at its spread, with the others at a moderate shape.
        """
        if self.recipe.unset is None:
            return
        xp, unset = self._xp, [self._slots[name] for name in self.recipe.unset]
        kinds = {slot.name: _kind(slot.link) for slot in unset}
        positives, one = [name for name in kinds if kinds[name] == "positive"], xp.ones(self._sources)
        centres, spreads, others = [0 * one], [dict.fromkeys(positives, one)], []
        if set(kinds.values()) - {"bounded"}:
            y = self._column(self.recipe.reading.response).reshape(self._sources, -1).astype(float, copy=False)
            few = xp.sort(y[:, :: y.shape[1] // _SORTED | 1], axis=1)
            low, middle, high = (few[:, int(share * few.shape[1])] for share in (0.25, 0.5, 0.75))
            mean = xp.einsum("mr->m", y) / y.shape[1]
            if "real" in kinds.values():
                centres.append(middle)
                if xp is not np or ((few[:, 0] >= 0) & (mean > 0)).any():
                    others.append((xp.log(xp.where((few[:, 0] >= 0) & (mean > 0), mean, 1.0)), spreads[0]))
            if positives:
                y = y - mean[:, None]
                deviation = xp.sqrt((xp.einsum("mr,mr->m", y, y) if xp is np else (y * y).sum(axis=1)) / y.shape[1])
                spreads += [dict.fromkeys(positives, spread) for spread in ((high - low) / 2, deviation)]
                for name in positives if 2 <= len(positives) <= 3 else ():
                    if len(centres) == 1:
                        others.append((centres[0], spreads[0] | {name: abs(mean)}))
                    else:
                        others.append((middle, dict.fromkeys(positives, 4 * one) | {name: (high - low) / 1.5}))
        for centre, spread in [*product(centres, spreads), *others]:
            local = {slot: _generic(slot, centre, spread.get(slot.name, one))[:, None] for slot in unset}
            yield self._theta({slot.name: x[:, :, :1] if slot.is_product else x for slot, x in local.items()})
        if self.recipe.regresses:
            yield from self._regressions(unset, positives)

    def _regressions(self, unset: list[_Slot], positives: list[str]) -> Iterator[Array]:
        """The first real with a formula at the least-squares fit of the response, with the first positive at the
        residuals' spread; and at that of its log, or of its logit."""
        xp, widths = self._xp, [len(one) for one in self.recipe.reading.sample(self._inputs).designs]
        slots = [x for x in unset if x.design is not None and widths[x.design] > 1 and (x.is_product or not x.shape)]
        if not slots or (y := self._column(self.recipe.reading.response)).ndim > 2:
            return
        slot, y, one = slots[0], y.astype(float, copy=False), xp.ones(self._sources)
        others = [x for x in unset if x is not slot and not x.is_product]

        def beside(fitted: Array, spread: Array) -> Array:
            spreads = dict.fromkeys([name for name in positives if name != slot.name][:1], spread)
            local = {x.name: _generic(x, 0 * one, spreads.get(x.name, 4 * one))[:, None] for x in others}
            return put(self._theta(local), np.s_[:, slot.start : slot.stop], fitted)

        if not any(slot.link.saturates(slot.shape)):
            fitted = self._fit(slot.name, y)
            squares = xp.einsum("mr,mr->m", y, y) if xp is np else (y * y).sum(axis=1)
            # The design is orthonormal, so what it explains is the squared length of the coefficients.
            spread = xp.sqrt(abs(squares / y.shape[1] - (fitted * fitted).sum(axis=1)))
            yield from (beside(fitted, share * spread) for share in (1.0, 0.6)[: 1 + bool(positives)])
        if xp is not np or (y[:, :64] >= 0).all(axis=1).any():
            narrow = y.astype(np.float32)
            is_share, mean = (narrow.max(axis=1) <= 1)[:, None], narrow.mean(axis=1, keepdims=True)
            odds = (narrow + mean / 8) / (1 + is_share * (np.float32(0.125) - mean / 8 - narrow))
            fitted = self._fit(slot.name, (logs := xp.log(odds)).astype(float))
            level = xp.log(mean / (1 - is_share * mean)) - logs.mean(axis=1, keepdims=True)
            fitted += self._fit(slot.name, level.astype(float), net_of_offset=False)
            yield from (beside(fitted, size * one) for size in (1.0, 5.0)[: 1 + bool(positives)])

    def _with_init(self, theta: Array, source: Array) -> Array:
        """Each member's θ, (m, P), with the user's starts in place."""
        xp = self._xp
        for slot in (slot for slot in self.recipe.slots if slot.name in self.init):
            (level, coordinates), where = self.init[slot.name], slice(slot.start, slot.stop)
            part = theta[:, where]
            if level is not None:
                unit = members_of(self._fit(slot.name, xp.ones((1, 1)), net_of_offset=False), source)
                part = (level[:, :, None] * unit[:, None]).reshape(len(theta), -1)
            if coordinates is not None:
                upper = None if slot.design is None else take(self.whitening.upper, source)[:, where, where]
                current = linalg.apply(None if upper is None else linalg.pseudo_invert(upper), part)
                part = linalg.apply(upper, xp.where(xp.isnan(coordinates), current, coordinates))
            theta = put(theta, np.s_[:, where], part)
        return theta


def _inverse(gram: Array) -> Array:
    """A ridge leaves a column that the sample misses at 0. A second term keeps it from shrinking the others."""
    root = linalg.inverse_root(gram + _RIDGE * np.eye(gram.shape[1]))
    inverse = linalg.product(root, linalg.transpose(root))
    return inverse + _RIDGE * linalg.product(inverse, inverse)


def _sampled(starts: Starts) -> tuple[Inputs, Whitening]:
    """The rows that the starts look at, as inputs of their own."""
    inputs, part = starts._inputs, starts._inputs.part
    arrays = jax.tree.map(starts._pick, (inputs.columns, inputs.offsets, inputs.designs))
    size = starts.recipe.picks or part.longest
    return Inputs(
        Part(part.lengths * 0 + size, False, size, size, True, {}, None, None, None), *arrays
    ), starts.whitening


def _is_partial(init: Init) -> bool:
    return init.level is None and isinstance(init.coordinates, np.ndarray) and bool(np.isnan(init.coordinates).any())


def _kind(link: Link) -> str:
    if isinstance(link, Elementwise):
        return "bounded" if np.isfinite(link.high) else "positive" if np.isfinite(link.low) else "real"
    return "real" if isinstance(link, Ordered) else "positive" if isinstance(link, Covariance) else "bounded"


def _generic(slot: _Slot, centre: Array, spread: Array) -> Array:
    """(sources, size) link-scale values."""
    xp, link, kind = namespace(centre), slot.link, _kind(slot.link)
    saturates = np.array(link.saturates(slot.shape))
    if isinstance(link, Elementwise):
        natural = {"real": centre, "positive": spread}.get(kind, centre * 0 + (link.low + link.high) / 2)
        return xp.repeat(link.to_free(natural, ()), len(saturates), axis=1)
    if kind == "bounded":
        return xp.zeros((len(centre), len(saturates)))
    return xp.where(saturates, xp.log(spread)[:, None], centre[:, None] * (kind == "real"))
