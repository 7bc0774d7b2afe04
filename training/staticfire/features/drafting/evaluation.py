"""What a drafter gains on this machine: the same prompts, answered plainly and with drafts."""

from typing import ClassVar

from staticfire.config.console import Table, counted, progress, warn
from staticfire.config.results import Metrics
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.data.prepare import Needs
from staticfire.evaluation.kinds import Evaluation, EvaluationFlags, ModelKind, Score
from staticfire.grading.corpus import PlainPrompts
from staticfire.grading.rows import StoredRows
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.drafter.files import DRAFTS
from staticfire.models.saved import SavedModel

_ROWS = 32
_NEW_TOKENS = 256


class DrafterEvaluation(Evaluation):
    rows: int
    tokens: int
    device: str

    def score(self) -> Score:
        return self._scored("tokens_per_pass")

    def tables(self) -> list[Table]:
        m = self.metrics
        rows = [
            ["Plain", "1.00", f"{m['plain_tokens_per_second']:,.1f}"],
            ["Speculative", f"{m['tokens_per_pass']:.2f}", f"{m['tokens_per_second']:,.1f}"],
        ]
        return [(["Greedy decoding", "Tokens/pass", "Tokens/s"], rows)]

    def notes(self) -> list[str]:
        return [
            f"{self.metrics['speedup']:.2f} times as fast on {self.device}, over {counted(self.rows, 'prompt')} "
            f"answered one at a time. {self.metrics['same_answers']} of the answers were the same, token for token."
        ]


class DrafterKind(ModelKind):
    examples: ClassVar[str] = DRAFTS
    evaluation = DrafterEvaluation
    measures_rival = False
    comparable_with_base = False

    def needs(self, config: EvaluationFlags, found: SavedModel) -> Needs:
        return Needs(found.vocabulary, builder=PlainPrompts(None, trains=False))

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        from staticfire.features.drafting.timing import prompt_ids, timed

        corpus = self.held_out(config, found, workspace)
        plain = []
        drafted = []
        with config.computing() as placement, progress("prompt", 1) as show:
            model = found.load(placement, workspace)
            rows = StoredRows(corpus, "val", model.longest_context(DecodingFlags())[0])
            if rows.too_long:
                warn(f"Leaving out {counted(rows.too_long, 'prompt')} that the model's context cannot hold.")
            chosen = evenly_spaced(len(rows), config.given().get("eval_rows", _ROWS))
            for done, at in enumerate(chosen):
                prompt = prompt_ids(model, rows[int(at)])
                most = config.max_new_tokens or _NEW_TOKENS
                plain.append(timed(model, prompt, "ar", most))
                drafted.append(timed(model, prompt, "speculative", most))
                show((done + 1) / len(chosen), f"{done + 1}/{len(chosen)}")
        slow, fast = (
            sum(len(a.ids) for a in answers) / sum(a.seconds for a in answers) for answers in (plain, drafted)
        )
        tokens = sum(len(each.ids) for each in drafted)
        passes = sum(each.passes for each in drafted)
        same = sum(first.ids == second.ids for first, second in zip(plain, drafted, strict=True))
        metrics: Metrics = {"tokens_per_pass": tokens / passes, "speedup": fast / slow, "same_answers": same}
        return DrafterEvaluation(
            data=config.data_label(corpus.name),
            rows=len(chosen),
            tokens=tokens,
            device=str(config.hardware()),
            metrics=metrics | {"tokens_per_second": fast, "plain_tokens_per_second": slow},
        )
