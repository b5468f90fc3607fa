"""The tables, summary and report of several DCM models or subjects."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from bayesimg.analyses.dcm.peb import PebFields, PebResult, estimate_peb
from bayesimg.analyses.dcm.study import DcmStudy, DcmTask
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.tables import format_table
from bayesimg.logs import get_logger
from bayesimg.report.contents import Plot, PlotSeries, ReportContents, ReportTable, SummaryRow
from bayesimg.stats.evidence import infer_fixed_effects
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.dcm.fit_outputs import FAILURE_REASONS, build_diagrams

log = get_logger(__name__)

TABLE_NAMES = ("fits.tsv", "evidence.tsv", "averages.tsv", "group.tsv", "embedding.tsv")
PEB_TABLE_NAMES = ("peb.tsv", "peb_regions.tsv")
_MIN_GROUP_SUBJECTS = 3
_SIGNIFICANCE_LEVEL = 0.05
_STRONG_PROBABILITY = 0.95


def _describe_effect(connections: list[str], columns: dict[str, Floats]) -> str:
    """List the significant connections with their intervals, or else what is not ruled out."""

    def format_interval(index: int | np.intp) -> str:
        low, high = columns["lower_95"][index], columns["upper_95"][index]
        return f"{connections[index]} (95% interval {low:.2g} to {high:.2g})"

    if len(significant := np.flatnonzero(columns["corrected_p"] < _SIGNIFICANCE_LEVEL)):
        return ", ".join(map(format_interval, significant))
    strongest = np.abs(columns["z"]).argmax()
    limits = np.maximum(-columns["lower_95"], columns["upper_95"])
    return (
        f"no effect is significant after correction; the strongest is {format_interval(strongest)}"
        f", and effects of up to {limits.min():.2g} to {limits.max():.2g}, depending on the "
        "connection, are not ruled out"
    )


def _describe_peb_effect(result: PebResult, index: int) -> str:
    """List the probable connections, or else the most probable one and the best target region."""
    probability, mean, sd, log_factors = (values[index] for values in result.average)

    def format_connection(k: int | np.intp) -> str:
        return (
            f"{result.connections[k]} ({mean[k]:.2g} +- {sd[k]:.2g}, "
            f"probability {probability[k]:.2f})"
        )

    if len(probable := np.flatnonzero(probability > _STRONG_PROBABILITY)):
        return ", ".join(map(format_connection, probable))
    return (
        f"no single connection has a probability above {_STRONG_PROBABILITY}; the most probable is "
        f"{format_connection(probability.argmax())}, and the log Bayes factor for some connection "
        f"into {result.regions[log_factors.argmax()]} is {log_factors.max():.1f}"
    )


@dataclass
class StudyOutputs:
    """Adds a study's tables to a run, and collects its summary and its report."""

    run: RunContext
    study: DcmStudy
    subjects: list[str]
    models: list[str]
    summary: dict[str, Any] = field(default_factory=dict)
    findings: list[SummaryRow] = field(default_factory=list)
    tables: list[ReportTable] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    edge_values: dict[str, tuple[float, bool]] = field(default_factory=dict)

    def _add_table(self, name: str, columns: dict[str, Any]) -> None:
        self.run.outputs.add_text(name, format_table(columns))

    def add_fits(self) -> None:
        """List every fit with its status."""
        fits = [fit for row in self.study.fits for fit in row]
        columns: dict[str, Any] = {
            "subject": np.repeat(self.subjects, len(self.models)),
            "model": self.models * len(self.subjects),
            "status": [fit.status for fit in fits],
            "free_energy": [fit.posterior.free_energy for fit in fits],
            "variance_explained": [fit.compute_variance_explained()[0] for fit in fits],
            "iterations": [fit.posterior.iterations for fit in fits],
        }
        self._add_table("fits.tsv", columns)
        failures = [
            {"subject": subject, "model": model, "status": status}
            for subject, model, status, *_ in zip(*columns.values(), strict=True)
            if status != "fitted"
        ]
        for failure in failures:
            subject, model, status = failure.values()
            log.warning(
                "%s, %s is excluded from comparisons: %s", subject, model, FAILURE_REASONS[status]
            )
        self.summary |= {"subjects": self.subjects, "models": self.models, "left_out": failures}
        valid_count = f"{len(fits) - len(failures)} of {len(fits)}"
        self.findings.append(
            SummaryRow("Valid fits", valid_count, "all", not failures, "See fits.tsv.")
        )
        max_explained = np.reshape(columns["variance_explained"], (len(self.subjects), -1)).max(
            axis=1
        )
        bars = [
            PlotSeries.from_arrays(
                1 + np.arange(len(max_explained)), 100 * max_explained, "", "bars"
            )
        ]
        self.plots.append(Plot("Variance explained by the best model", "subject", "%", bars))

    def add_comparison(self) -> None:
        """Compare the models in the subjects whose fits are all valid."""
        study = self.study
        if len(self.subjects) == 1:
            subjects, is_valid = self.subjects, np.isfinite(study.free_energy[0])
            models = np.array(self.models)[is_valid].tolist()
            evidence = study.free_energy[:, is_valid]
        else:
            subjects, models = np.array(self.subjects)[study.is_complete].tolist(), self.models
            evidence = study.free_energy[study.is_complete]
        if not evidence.size:
            log.warning("model comparison is skipped: no subject has a valid fit of every model")
            return
        self._add_table(
            "evidence.tsv", {"subject": subjects, **dict(zip(models, evidence.T, strict=True))}
        )
        total, probability = evidence.sum(axis=0), infer_fixed_effects(evidence)
        self.summary |= {
            "subjects_compared": len(subjects),
            "free_energy": dict(zip(models, total, strict=True)),
            "model_probability": dict(zip(models, probability, strict=True)),
        }
        columns = {
            "model": models,
            "log_bayes_factor": total - total.max(),
            "probability": probability,
            "best_in_subjects": np.bincount(evidence.argmax(axis=1), minlength=len(models)),
        }
        self.tables.append(ReportTable.from_columns("Fixed-effects model comparison", columns))
        for model, free_energy, model_probability in zip(models, total, probability, strict=True):
            suffix = f", probability {model_probability:.3g}" * (len(models) > 1)
            self.run.add_summary([f"{model}: free energy {free_energy:.2f}{suffix}"])

    def add_averages(self) -> None:
        """Write each subject's connections, averaged over the models."""
        names, (mean, variance) = list(self.study.connections), self.study.averages
        subjects = np.array(self.subjects)[self.study.is_usable]
        columns = {
            "subject": np.repeat(subjects, len(names)),
            "connection": names * len(subjects),
            "mean": mean.ravel(),
            "sd": np.sqrt(variance.ravel()),
        }
        self._add_table("averages.tsv", columns)
        if len(subjects):
            group_mean = mean.mean(axis=0)
            standard_error = np.sqrt(variance.sum(axis=0)) / len(subjects)
            self.edge_values = dict(
                zip(
                    names,
                    zip(group_mean, np.abs(group_mean) > 2 * standard_error, strict=True),
                    strict=True,
                )
            )

    def add_group_effects(self, covariates: dict[str, Floats]) -> None:
        """Test each connection's mean, and its covariates."""
        if self.study.is_usable.sum() < _MIN_GROUP_SUBJECTS and not covariates:
            return
        from bayesimg.analyses.dcm.group_effects import estimate_group_effects

        try:
            effects = estimate_group_effects(self.study, covariates)
        except InputError as error:
            log.warning("the group analysis (`effect`) of the valid fits is skipped: %s", error)
            return
        names = list(self.study.connections)
        values = {
            name: getattr(effects, name)
            for name in ("estimate", "standard_error", "z", "p", "corrected_p")
        }
        values["lower_95"] = effects.estimate - effects.margin_of_error
        values["upper_95"] = effects.estimate + effects.margin_of_error
        labels = {
            "effect": np.repeat(effects.names, len(names)),
            "connection": names * len(effects.names),
        }
        self._add_table(
            "group.tsv", labels | {name: value.ravel() for name, value in values.items()}
        )
        is_significant = effects.corrected_p < _SIGNIFICANCE_LEVEL
        for index, effect in enumerate(effects.names):
            columns = {name: value[index] for name, value in values.items()}
            self.tables.append(
                ReportTable.from_columns(
                    f"Group effect: {effect}", {"connection": names, **columns}
                )
            )
            if index:
                self.run.add_summary([f"{effect}: {_describe_effect(names, columns)}"])
        self.edge_values = dict(
            zip(names, zip(effects.estimate[0], is_significant[0], strict=True), strict=True)
        )

    def add_peb(
        self,
        tasks: Sequence[Sequence[DcmTask]],
        covariates: dict[str, Floats],
        fields: PebFields,
        seed: int,
    ) -> None:
        """Model the connections jointly over subjects, and average over the reduced models."""
        try:
            result = estimate_peb(
                tasks, self.study, covariates, fields, seed=seed, jobs=self.run.runner
            )
        except InputError as error:
            log.warning("the hierarchical model (`peb`) of the valid fits is skipped: %s", error)
            return
        average, effects = result.average, result.effects
        connections = {
            "effect": np.repeat(effects, len(result.connections)),
            "connection": result.connections * len(effects),
            "probability": average.probability.ravel(),
            "mean": average.mean.ravel(),
            "sd": average.sd.ravel(),
            "full_mean": result.mean.ravel(),
            "full_sd": result.sd.ravel(),
            "between_sd": np.tile(result.between_sd, len(effects)),
        }
        regions = {
            "effect": np.repeat(effects, len(result.regions)),
            "region": result.regions * len(effects),
            "log_bayes_factor": average.set_log_bayes_factor.ravel(),
        }
        titles = "PEB: the average over reduced models", "PEB: any connection into a region"
        for name, title, columns in zip(
            PEB_TABLE_NAMES, titles, (connections, regions), strict=True
        ):
            self._add_table(name, columns)
            self.tables.append(ReportTable.from_columns(title, columns))
        model = self.models[result.model_index]
        self.summary["peb"] = {"model": model, "subject_count": result.subject_count}
        for index, effect in enumerate(effects):
            title = f"PEB of {model}, {effect}"
            self.findings.append(SummaryRow(title, _describe_peb_effect(result, index)))
            self.run.add_summary(self.findings[-1:])

    def add_embedding(self, labels: Sequence[str], seed: int) -> None:
        """Classify the subjects from their averaged connections."""
        from bayesimg.analyses.dcm.embedding import classify_subjects, select_features

        is_usable = self.study.is_usable
        true_labels = np.array(labels)[is_usable].tolist()
        try:
            features = select_features(self.study, true_labels)
            embedding = classify_subjects(self.study.averages[0][:, features], true_labels, seed)
        except InputError as error:
            log.warning("the classification (`classify`) of the valid fits is skipped: %s", error)
            return
        subjects = np.array(self.subjects)[is_usable]
        self._add_table(
            "embedding.tsv",
            {"subject": subjects, "group": true_labels, "predicted": embedding.predicted},
        )
        if not features.all():
            log.info(
                "the driving inputs are excluded from the features, since the groups may differ "
                "in scanner gain"
            )
        accuracy, selected = embedding.accuracy, np.zeros(len(features))
        selected[features] = embedding.selected
        self.summary["embedding"] = asdict(accuracy) | {
            "separated": embedding.separated,
            "selected": dict(zip(self.study.connections, selected, strict=True)),
        }
        (low, high) = accuracy.interval
        relation = "above" if embedding.separated else "not clearly above"
        text = f"{accuracy.balanced_accuracy:.0%} ({low:.0%} to {high:.0%}), {relation} chance"
        self.findings.append(SummaryRow("Balanced accuracy", text))
        self.run.add_summary(self.findings[-1:])

    def build_report(self) -> ReportContents:
        """Return the report of all that was added."""
        networks = [fit.network for fit in self.study.fits[0]]
        diagrams = build_diagrams(networks, self.edge_values) if self.edge_values else []
        return ReportContents(
            "Dynamic causal models",
            plots=self.plots,
            findings=self.findings,
            tables=self.tables,
            graphs=diagrams,
        )
