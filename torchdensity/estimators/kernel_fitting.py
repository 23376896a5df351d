"""Fitting a kernel density: at once, batch by batch, or to new rows under what it has learned."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._kernels.lookup import find_kernel
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.categories import Columns
from torchdensity._model.density import Density
from torchdensity._model.parts import Parts
from torchdensity._runtime.arguments import check_count, check_rtol
from torchdensity._runtime.tensors import cast
from torchdensity._runtime.upstream import is_transformed
from torchdensity._selection import auto
from torchdensity._selection.request import Request
from torchdensity._selection.rules import Selection
from torchdensity.estimators.base import column_labels, fitting
from torchdensity.estimators.growth import Appender
from torchdensity.estimators.guarded_loss import LeaveOneOutLoss
from torchdensity.estimators.kernel_categories import cross_fitted_scores, resolve_with_categories
from torchdensity.estimators.kernel_choice import Learned, Resolved, is_auto, resolve, warped
from torchdensity.estimators.kernel_rows import Rows, group_numbers, read_rows
from torchdensity.estimators.schedule import advanced, new_schedule


def derived_state(resolved: Resolved) -> dict[str, object]:
    chosen = resolved.selection
    return {
        "scales_": resolved.scales,
        "_bandwidth": chosen.bandwidth,
        "_parts": resolved.parts and resolved.parts.to_state(),
        "degenerate_axes_": chosen.degenerate_axes,
        "guards_": chosen.guards,
        "converged_": chosen.converged,
        "history_": chosen.objectives,
        "bandwidth_history_": chosen.steps,
    }


def row_state(rows: Rows) -> dict[str, object]:
    return {
        "data_": rows.data,
        "weights_": rows.weights,
        "counts_": rows.counts,
        "_groups": rows.groups,
    }


def _about(rows: Rows) -> dict[str, Any]:
    """The fields of a request that describe the data."""
    data = cast(rows.data, torch.promote_types(rows.data.dtype, torch.float32))
    return rows._asdict() | {"data": data, "groups": group_numbers(rows.groups)}


class KernelEstimator(LeaveOneOutLoss):
    """Subclasses say what their settings ask for, and which space they describe."""

    progress: bool
    max_rows: int | None

    def _request(
        self, new: Tensor, facts: dict[str, Any], **common: Any
    ) -> tuple[Request, dict[str, Any]]:
        """Check the settings and the ``new`` rows; returns what to ask for, and state to keep."""
        raise NotImplementedError

    def _fit_points(self, X: Any) -> tuple[Tensor, dict[str, Any]]:
        return self._training_points(X)

    def _limit(self) -> int | None:
        return None if self.max_rows is None else check_count(self.max_rows, "max_rows")

    def _asked(
        self, rows: Rows, added: int, facts: dict[str, Any]
    ) -> tuple[Request, dict[str, Any]]:
        check_rtol(self.rtol)
        common: dict[str, Any] = _about(rows) | {
            "random_state": self.random_state,
            "progress": self.progress,
        }
        request, state = self._request(common["data"][-added:], facts, **common)
        if self.trainable and is_auto(request.bandwidth):
            # What trains is one bandwidth over kernels that sit on the rows.
            request = dataclasses.replace(request, bandwidth="loo")
        return request, state | facts | row_state(rows) | {"_adapted": rows.scales is None}

    def _settings(self, request: Request) -> str:
        """Those under which a choice holds."""
        given = (request.bandwidth_type, request.adaptive, request.warp, request.random_state)
        rule = request.bandwidth if isinstance(request.bandwidth, str) else None
        return repr((rule, *given, request.kernel.name, *request.space, request.scales is None))

    def _choose(self, request: Request, state: dict[str, Any], earlier: Any = None) -> None:
        if state.get("_penalties") is None:
            resolved = resolve(request, None, earlier)
        else:
            columns = Columns(state["_categories"], state["n_features_in_"])
            codes = columns.split(state["data_"]).codes
            resolved, state["_penalties"] = resolve_with_categories(
                request, columns, codes, state["_penalties"]
            )
        choice = resolved.choice and resolved.choice.to_state()
        self._commit(
            request.data.device,
            _rule=request.bandwidth if isinstance(request.bandwidth, str) else None,
            _choice=choice and {"facts": choice[0], "tensors": choice[1]},
            _schedule=new_schedule(self._settings(request), request.data, choice is not None),
            **derived_state(resolved),
            **state,
        )
        self._start_training_from()
        if resolved.selection.spread is not None:
            self._remember("spread", (resolved.selection.spread, len(request.data)))

    def _settle(self) -> None:
        super()._settle()
        # Moved or warped centres are not the rows, so they do not follow an edit by themselves.
        if not is_transformed() and self._was_edited() and self._parts and not self.trainable:
            facts = {name: getattr(self, name) for name in self._COMMON_FACTS}
            fitting(lambda: self._choose(*self._asked(self._rows(), len(self.data_), facts)))()

    def _made_density(self, dtype: torch.dtype, reused: bool) -> Density:
        if reused:
            self._settle()
        return super()._made_density(dtype, reused)

    def _chosen(self) -> auto.Choice | None:
        return self._choice and auto.Choice.from_state(**self._choice)  # type: ignore[return-value]

    def _learned(self) -> Learned:
        if self._choice is not None:
            return Learned(self._chosen(), Selection(self.data_), None)
        selection = Selection(
            self._wide_bandwidth().detach(), self.degenerate_axes_, self.guards_,
            self.converged_, self.history_, self.bandwidth_history_,
        )  # fmt: skip
        return Learned(None, selection, self._parts and Parts.from_state(self._parts).warp)  # type: ignore[arg-type]

    @fitting
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        sample_scale: Any = None,
        *,
        counts: Any = None,
        groups: Any = None,
    ) -> Self:
        """Copy (N, D) or (N,) data and choose the kernels; ``y`` is ignored.

        Args:
            sample_weight: each row's importance, in any unit.
            sample_scale: each row's own multiple of the bandwidth.
            counts: how often each row was seen; the same as repeating it.
            groups: labels shared by rows that depend on each other, which are held out together.
        """
        data, facts = self._fit_points(X)
        rows = read_rows(data, sample_weight, sample_scale, counts, groups, True).copied(
            self._limit()
        )
        self._choose(*self._asked(self._with_weight(rows), len(data), facts))
        return self

    def _with_weight(self, rows: Rows) -> Rows:
        checked = self.max_rows is None and rows.counts is None
        if not checked and rows.masses is not None and not rows.masses.any():
            raise ValueError("every row that would be kept has zero weight or count")
        return rows

    @fitting
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        sample_scale: Any = None,
        *,
        counts: Any = None,
        groups: Any = None,
    ) -> Self:
        """Append rows, dropping the oldest past ``max_rows``.

        A named rule then sees all the rows. "auto" chooses again once as many rows have been added
        as it last chose on, or sooner if they leave those rows' range. A trainable bandwidth keeps
        its value, as does "loo" under ``max_rows``.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight, sample_scale, counts=counts, groups=groups)
        data, facts = self._training_points(X, appending=True)
        new = read_rows(data, sample_weight, sample_scale, counts, groups, False)
        appender, limit = self._cache.get("appender") or Appender(), self._limit()
        edited = self._was_edited()
        rows = self._rows().extended(new, appender, limit)
        if new.masses is not None and not new.masses.any():
            self._with_weight(rows)
        request, state = self._asked(rows, len(data), facts)
        rule, unchanged, schedule = request.bandwidth, self._same_settings(request), None
        if unchanged and self._schedule is not None:
            schedule = advanced(self._schedule, request.data[-len(data) :])
        due = schedule is None or (is_auto(rule) and (edited or schedule["rows_left"] <= 0))
        if self.reference_factor is not None:
            self._carry_over(request, state)
        elif due or not isinstance(rule, str):
            self._choose(request, state, self._recall("spread") if limit is None else None)
        elif is_auto(rule) or limit is not None:
            learned = self._learned() if rule in ("auto", "loo") else None
            given: dict[str, Any] = {} if rows.scales is None else {"scales_": rows.scales}
            given |= {"_penalties": self._penalties}
            self._commit(
                data.device,
                _schedule=schedule,
                _pending=lambda: derived_state(resolve(request, learned)),
                **state | given,
            )
        else:
            self._choose(request, state, self._recall("spread"))
        self._cache["appender"] = appender
        return self

    def _carry_over(self, request: Request, state: dict[str, Any]) -> None:
        learned = self._learned()
        if learned.choice is not None and not self._same_settings(request):
            raise ValueError(
                "the settings have changed since this model chose its kernels; use fit"
            )
        state |= {"_penalties": self._penalties}
        self._commit(request.data.device, **state, **derived_state(resolve(request, learned)))

    def _same_settings(self, request: Request) -> bool:
        return self._schedule is not None and self._schedule["settings"] == self._settings(request)

    @fitting
    def replace_data(
        self,
        X: Any,
        sample_weight: Any = None,
        sample_scale: Any = None,
        *,
        counts: Any = None,
        groups: Any = None,
    ) -> Self:
        """Take these rows in place of the old, and keep the bandwidth, or what "auto" chose."""
        self._require_fitted()
        data, facts = self._training_points(X, appending=True)
        rows = read_rows(data, sample_weight, sample_scale, counts, groups, True).copied(
            self._limit()
        )
        self._carry_over(*self._asked(self._with_weight(rows), len(data), facts))
        return self

    def _held_out_log_prob(self, groups: Tensor | None) -> Tensor:
        rows, density, choice = self._rows(), self._density(), self._chosen()
        groups = group_numbers(rows.groups, groups)
        # Kernels shaped by their neighbours, and a matrix made by a rule, remember each row.
        remembers = self._rule is not None and self._bandwidth.ndim == 2 and not self.trainable
        remembers &= self.n_features_in_ > 1 and self._penalties is None
        if choice is None and not remembers:
            if groups is None:
                return self.loo_log_prob()
            points = cast(self.data_, density.dtype)
            shared = groups.bincount()[groups] > 1
            shared = shared if rows.counts is None else shared | (rows.counts > 1)
            # Leaving single rows out is the quicker pass, and a few stray copies need not slow it.
            if 2 * int(shared.sum()) > len(shared):
                return density.grouped(groups).log_prob(points[None], groups[None])[0]
            together = density.grouped(groups).log_prob(points[None, shared], groups[None, shared])
            return self.loo_log_prob().index_put((shared,), together[0])
        about: dict[str, Any] = _about(rows) | {"groups": groups, "space": self._space()}
        request = Request(self._rule, "full", find_kernel(self._kernel), **about)
        if choice is not None:
            request = dataclasses.replace(request, bandwidth_type=None)
            if self._penalties is None:
                return auto.held_out_scores(choice, request)
            return cross_fitted_scores(choice, request, self._columns(), self._penalties)
        warp = density.warp
        scores = auto.held_out_scores_of_rule(warped(request, warp), self._bandwidth, self.scales_)
        return scores if warp is None else scores + warp.log_slope(request.data).sum(1).to(scores)

    def summary(self) -> str:
        """What was chosen and, under "auto", what each choice gained on held-out rows."""
        self._require_fitted()
        rows, dim = len(self.data_), self.n_features_in_
        head = f"{type(self).__name__} of {rows:,} rows and {dim} column{'s' * (dim > 1)}"
        names, columns, smoothing = column_labels(self.__dict__), self._columns(), []
        if (shares := self.smoothing_) is not None:
            each = zip(columns.categorical, shares.tolist(), strict=True)
            text = ", ".join(f"{names[d] if names else d}: {share:.3g}" for d, share in each)
            smoothing = [f"{'smoothing':16}{text}"]
        if (choice := self._chosen()) is not None:
            numeric = names and [names[d] for d in columns.numeric]
            return "\n".join([head, auto.summary(choice, numeric), *smoothing])
        dim = len(columns.numeric)
        widths = Bandwidth.of(self.bandwidth_.detach()).widths(max(dim, 1))[0, :dim].tolist()
        lines = {
            "bandwidth": "trained" if self.reference_factor is not None else self._rule or "given",
            "bandwidth_type": Bandwidth.of(self._bandwidth).kind,
            "widths": ", ".join(f"{width:.3g}" for width in widths[:12]) + ", ..." * (dim > 12),
            "adaptive": "no" if self.scales_ is None else "yes",
            "warp": "no" if self._density().warp is None else "yes",
            "guards": ", ".join(self.guards_) or "none",
        }
        return "\n".join([head, *(f"{name:16}{text}" for name, text in lines.items()), *smoothing])
