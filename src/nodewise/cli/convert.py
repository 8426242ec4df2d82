"""`nodewise convert`."""

from pathlib import Path

from nodewise.checkpoints import folders
from nodewise.errors import UserError
from nodewise.models.architecture import read_architecture
from nodewise.ranks.noise import quieten
from nodewise.storage.files import read_json, staged_folder


def convert_folder(source: Path, target: Path) -> None:
    if not source.is_dir():
        raise UserError(f"there is no folder {source}.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Name a new folder.")
    is_megatron = folders.is_megatron(source)
    assets = folders.assets_of(source) if is_megatron else source
    model = read_architecture(assets / "config.json")

    quieten()
    from nodewise.checkpoints import proven
    from nodewise.checkpoints.huggingface import HuggingFaceWeights

    device = proven.CPU
    with staged_folder(target.absolute()) as folder:
        if is_megatron:
            proven.export_model(folders.weights_of(source), model, assets, folder, device)
        else:
            proven.import_model(HuggingFaceWeights(source, model), model, assets, folder, device)
    proof = read_json(target / proven.PROOF)
    logits = "the model is too large to compare logits here"
    if (difference := proof["logit_difference"]) is not None:
        logits = f"logits agree with transformers' to {difference:.0e}"
    kind = "a Hugging Face model" if is_megatron else "an mcore checkpoint"
    print(f"Wrote {kind} to {target}. All {len(proof['tensors'])} checksums match; {logits}.")
