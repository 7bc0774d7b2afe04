"""A router as a kind of model: its metrics, its evaluation, and their text. Importing this needs no torch."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from staticfire.config.console import Table, warn
from staticfire.config.errors import InputError, StaticfireError
from staticfire.config.hub import without_waiting
from staticfire.config.results import Metric
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import Needs
from staticfire.data.readers.columns import QUERIES
from staticfire.data.readers.sources import read_prompts
from staticfire.evaluation.kinds import Evaluation, EvaluationFlags, ModelKind, Score
from staticfire.features.routing.baseline import OFF_TOPIC, fitted_baseline
from staticfire.features.routing.encoder_files import DEFAULT_ENCODER, ENCODER_FOLDER, EncoderFiles
from staticfire.features.routing.evaluation import router_figures
from staticfire.features.routing.folder import RouterEvaluationFlags, find_router, is_encoder_alone
from staticfire.features.routing.lexical import Lexical
from staticfire.features.routing.router import Router, uses_language_model
from staticfire.features.routing.rows import Routes
from staticfire.models.saved import SavedModel
from staticfire.train.inference import InferenceFlags

if TYPE_CHECKING:
    from staticfire.engine.placement import Where

HIT_AT_1 = Metric("hit_at_1", "share of queries", higher_is_better=True, title="Held-out Hit@1")
FEWEST_ROWS_FOR_A_VERDICT = 100
_NO_ENCODER = "none"
_METHODS = {
    **{"combined": "The default", "encoder": "Fine-tuned encoder", "model": "Model alone", "probe": "Its probe"},
    **{"frozen": "Frozen encoder", "tfidf": "TF-IDF", "bm25": "BM25"},
}
_BASELINES = {"frozen": "the frozen encoder", "tfidf": "TF-IDF", "bm25": "BM25"}
_PARTS = {"encoder": "the encoder", "model": "the language model", "probe": "its probe", "tfidf": "TF-IDF"}


class RouterEvaluation(Evaluation):
    rows: int
    methods: dict[str, Json]
    confusions: list[Json]
    # The first release stored none of these.
    thresholds: list[Json] = []
    calibrated: bool = False
    off_topic_rows: int = 0
    weights: dict[str, float] = {}

    def score(self) -> Score:
        return self._scored(HIT_AT_1.name)

    def tables(self) -> list[Table]:
        def cell(figures: Json, name: str, form: str) -> str:
            low, high = figures[f"{name}_interval"]
            return f"{figures[name]:{form}} ({low:{form}} to {high:{form}})"

        forms = {"hit_at_1": ".1%", "hit_at_5": ".1%", "mrr": ".3f"}
        found = ((title, self.methods[name]) for name, title in _METHODS.items() if name in self.methods)
        rows = [[title, *(cell(each, *form) for form in forms.items())] for title, each in found]
        columns = {"wanted_precision": ".0%", "threshold": ".3f", "answered": ".1%", "precision": ".1%"}
        columns |= {"off_topic_refused": ".1%"}
        thresholds = [
            ["-" if each[name] is None else format(each[name], form) for name, form in columns.items()]
            for each in self.thresholds
        ]
        confusions = [[each["slug"], each["routed_to"], str(each["count"])] for each in self.confusions]
        tables = [
            (["Router", "Hit@1", "Hit@5", "MRR"], rows),
            (["Wanted precision", "Threshold", "Answered", "Precision", "Off-topic refused"], thresholds),
            (["Slug", "Routed to", "Times"], confusions),
        ]
        return [(header, rows) for header, rows in tables if rows]

    def notes(self) -> list[str]:
        notes = [f"{self.rows:,} queries, with 95% intervals."]
        if self.thresholds:
            used = ", ".join(title for name, title in _PARTS.items() if name in self.weights) or _PARTS["encoder"]
            notes += [
                f"The default uses {used}. Its scores are {'' if self.calibrated else 'not '}calibrated: on average "
                f"they are off by {100 * (self.metrics['calibration_error'] or 0):.1f} points.",
                f"They tell these queries from {self.off_topic_rows:,} off-topic ones with an AUROC of "
                f"{self.metrics['off_topic_auroc']:.3f}.",
            ]
        return [*notes, verdict(self.metrics, self.methods, self.rows)]


class RouterKind(ModelKind):
    examples: ClassVar[str] = Routes.kind
    evaluation = RouterEvaluation
    measures_rival = False
    comparable_with_base = False

    def load(self, name: str, device: "Where", workspace: Workspace) -> object:
        return Router.load(SavedModel.find(name, workspace).base.folder, device, workspace)

    def open(self, name: str, flags: InferenceFlags, workspace: Workspace) -> object:
        folder = find_router(name, workspace)
        assert folder
        without_torch = flags.device in ("auto", "cpu") and not uses_language_model(folder)
        return Router.load(folder, flags.device if without_torch else flags.hardware().device, workspace)

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        _off_topic(config)
        flags = super().prepare(config, found, workspace)
        if (found.base.folder / ENCODER_FOLDER).is_dir() and "encoder" not in flags:
            return flags
        return flags | {"encoder": str(_baseline_encoder(config, found, workspace) or _NO_ENCODER)}

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        off_topic = _off_topic(config)
        weight = config.given().get("tfidf_weight")
        corpus = self.held_out(config, found, workspace)
        encoder = _baseline_encoder(config, found, workspace)
        with config.computing() as placement:
            frozen = None
            if encoder:
                slugs = Lexical.read(found.base.folder).slugs
                frozen = fitted_baseline(encoder, config.own_data(workspace), slugs, placement)
            figures = router_figures(found, corpus, placement, workspace, weight, off_topic, frozen)
        return RouterEvaluation(data=config.data_label(corpus.name), **figures)

    def rival_value(self, config: EvaluationFlags, rival: SavedModel, workspace: Workspace) -> float:
        corpus = self.held_out(config, rival, workspace)
        with config.computing() as placement:
            return router_figures(rival, corpus, placement, workspace, None)["metrics"][HIT_AT_1.name]

    def held_out(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Corpus:
        record = (run := config.run_folder(workspace)) and run.record()
        if not config.data and record and "documents" in record.source and "val_data" not in record.source:
            raise InputError("A finished router of notes knows all their passages. Give real queries as --data.")
        return super().held_out(config, found, workspace)

    def needs(self, config: EvaluationFlags, found: SavedModel) -> Needs:
        encoder = EncoderFiles(str(found.base.folder / ENCODER_FOLDER))
        vocabulary = encoder.vocabulary() if is_encoder_alone(found.base.folder) else found.vocabulary
        return Needs(vocabulary, Routes(config.query_field or config.text_field, config.slug_field))


def _off_topic(config: EvaluationFlags) -> list[str]:
    if not (file := RouterEvaluationFlags(**config.given(RouterEvaluationFlags)).off_topic):
        return OFF_TOPIC
    flags = DataFlags(data=file, encoding=config.encoding)
    return [text for _, text in read_prompts(flags, QUERIES, "a column named query")]


def _baseline_encoder(config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Path | None:
    """Returns the folder of the frozen encoder that a router without an encoder is compared with."""
    name = config.given().get("encoder")
    if (found.base.folder / ENCODER_FOLDER).is_dir():
        if name:
            raise InputError("This router is compared with its own encoder, frozen. Drop --encoder.")
        return None
    if name == _NO_ENCODER:
        return None
    try:
        if not config.training_data(workspace):
            raise InputError("The frozen encoder learns the router's training rows: give a --run that has its data.")
        with nullcontext() if name else without_waiting():
            return EncoderFiles(name or DEFAULT_ENCODER).files["config.json"].parent
    except StaticfireError as error:
        if name:
            raise
        warn(f"The baselines lack the frozen encoder. {error}")
        return None


def trained_router_lines(metrics: Json) -> list[str]:
    others = {"encoder": "the encoder alone", "model": "the model alone"} | _BASELINES
    shown = {title: metrics[key] for name, title in others.items() if (key := f"{name}_hit_at_1") in metrics}
    figures = ", ".join(f"{title} {share:.1%}" for title, share in shown.items())
    return [
        f"Held-out Hit@1: {metrics['hit_at_1']:.1%} ({figures}).",
        "`evaluate` says whether such differences are more than chance.",
    ]


def verdict(metrics: Json, methods: Json | None = None, rows: int | None = None) -> str:
    """Returns a sentence on whether the default method beats the best baseline."""
    if rows is not None and rows < FEWEST_ROWS_FOR_A_VERDICT:
        return f"That is too few to say which router is better. Evaluate on {FEWEST_ROWS_FOR_A_VERDICT} or more."
    scored = {name: metrics[key] for name in _BASELINES if (key := f"{name}_hit_at_1") in metrics}
    cheap = max(scored, key=scored.__getitem__)
    lead = 100 * (metrics["hit_at_1"] - scored[cheap])
    name = _BASELINES[cheap]
    low, high = methods[cheap]["combined_lead_interval"] if methods else (lead, lead)
    if lead and low <= 0 <= high:
        how = f"{'leads' if lead > 0 else 'trails'} {name} by {abs(lead):.1f} points"
        return f"The default {how} of Hit@1, which is within chance."
    if lead > 0:
        return f"The default leads {name} by {lead:.1f} points of Hit@1."
    how = f"wins by {-lead:.1f} points of Hit@1" if lead else "does as well"
    cure = f"Use route --method {cheap}."
    if cheap == "frozen":
        cure = "Try a lower --lr, or more rows." if "encoder_hit_at_1" in metrics else "Train again without --base."
    return f"The cheap baseline {how}: {name} needs no fine-tuning. {cure}"
