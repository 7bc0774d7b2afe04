"""The model card: the recipe, the data, the figures and the cost, from what the run recorded."""

import json
import re
from pathlib import Path, PurePath

from staticfire import __version__
from staticfire.config.console import duration
from staticfire.config.results import of_trained_modes
from staticfire.config.storage import Json
from staticfire.costs.ledger import Ledger
from staticfire.data.flags import parse_mix, write_mix
from staticfire.features.routing.folder import is_encoder_alone
from staticfire.grading.flags import with_files
from staticfire.runs.folder import RunFolder
from staticfire.runs.results import NOT_METRICS, read_evaluations


def model_card(name: str, run: RunFolder | None, folder: Path, checkpoint: int | None = None) -> str:
    """Of the files in `folder`, which may be from a `checkpoint` on the run's way. It names no path of this machine."""
    record, standard = run and run.record(), (folder / "config.json").exists() and not is_encoder_alone(folder)
    task = "text-classification" if is_encoder_alone(folder) else "text-generation"
    header: Json = {"pipeline_tag": task, "tags": ["staticfire"]}
    header |= {"library_name": "transformers"} if standard else {}
    if record and record.base and record.base["pretrained"] and record.base["source"].startswith("hf:"):
        header["base_model"] = record.base["source"].removeprefix("hf:").partition("@")[0]
    contents = ["A standard model, which `AutoModelForCausalLM.from_pretrained` loads."] * standard
    if (folder / "hybrid").exists():
        contents.append("`hybrid/`: the whole model with its diffusion mode, which Staticfire's `generate` loads.")
    if (folder / "custom_generate").exists():
        contents.append(
            "`drafter.safetensors` and `custom_generate/`: speculative decoding, which gives the same text sooner. "
            "Call `model.generate(**inputs, custom_generate=THIS_REPO, trust_remote_code=True)`."
        )
    if (folder / "encoder").exists():
        contents.append("`encoder/` and `onnx/`: the fine-tuned sentence encoder, for `SentenceTransformer` and ONNX.")
    if (folder / "router.json").exists():
        contents.append("`router.json`, with the classifiers' files: what Staticfire's `route` needs besides.")
    contents += [f"`{path.name}`: for llama.cpp." for path in sorted(folder.glob("*.gguf"))]
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {name}",
        f"{f'Trained by {record.stage} and e' if record else 'E'}xported with Staticfire {__version__}.",
        "\n".join(f"- {line}" for line in contents),
    ]
    if run and record:
        result, ledger = run.result() or {}, Ledger.read(run.path)
        if checkpoint:
            row = next((row for row in run.metrics() if row["step"] == checkpoint), {})
            metrics = {name: value for name, value in row.items() if name not in NOT_METRICS}
            result = {"step": checkpoint, "tokens": checkpoint * record.tokens_per_step, "metrics": metrics}
        size = {"parameters": record.parameters, "steps": result.get("step"), "tokens": result.get("tokens")}
        base = {"base": _public(record.base["source"])} if record.base else {}
        data = {key: _public(value) for key, value in record.source.items()}
        if reward := record.source.get("reward"):
            data["reward"] = with_files(reward, lambda file: str(_public(file)))
        if mix := record.source.get("mix"):
            data["mix"] = write_mix(each._replace(data=str(_public(each.data))) for each in parse_mix(mix))
        data |= {"training_tokens": record.train_tokens, "fingerprint": record.data_fingerprint, "rows": record.rows}
        figures = {
            f"at the checkpoint of step {checkpoint}" if checkpoint else "at the end of training": result.get("metrics")
        } | {
            f"evaluated on {label}": each["metrics"]
            for label, each in read_evaluations(run.path).items()
            if each["step"] == result.get("step")
        }
        figures = {when: each and of_trained_modes(each, record.config) for when, each in figures.items()}
        hardware = ", ".join(sorted({a.gpu for a in ledger.attempts if a.gpu and not a.rehearsed}))
        parts += ["## Recipe", _block(base | size | record.config), "## Data", _block(data), "## Figures"]
        parts += ["Losses named `val_loss` and the other figures are held out. Diffusion figures are upper bounds."]
        parts += [_block(figures), "## Cost"]
        where = hardware or "a local machine"
        parts += [f"{duration(ledger.seconds())} on {where}, and {ledger.usd():.2f} USD at Modal's prices."]
    return "\n\n".join(parts) + "\n"


def _public(value: object) -> object:
    return (
        PurePath(value.removesuffix("/model")).name
        if isinstance(value, str) and PurePath(value).is_absolute()
        else value
    )


def _block(values: Json) -> str:
    """Fenced, so that users' text stays text."""
    text = json.dumps({key: value for key, value in values.items() if value is not None}, indent=2)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}json\n{text}\n{fence}"
