"""Resolves `model.path`, `model.config` and `model.tokenizer`."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nodewise.core import hub
from nodewise.core.config.schema import Config
from nodewise.core.specs.architecture import Architecture
from nodewise.core.specs.data import TokenizerSpec
from nodewise.core.specs.files import InputFile
from nodewise.core.specs.model import ModelSpec
from nodewise.core.specs.verdict import read_verdict
from nodewise.core.storage.cache import fingerprint
from nodewise.core.storage.digests import input_digest
from nodewise.core.text_files import read_text, read_users_json, read_utf8
from nodewise.errors import UserError
from nodewise.models import peft_files
from nodewise.models.backend_choice import architecture_for
from nodewise.models.checkpoints import folders
from nodewise.models.checkpoints.megatron.contents import doubts, read_contents
from nodewise.models.checkpoints.torch_archive import Pickles
from nodewise.models.checkpoints.untrained import stored_names, untrained_warnings
from nodewise.models.checkpoints.weight_files import (
    BIN_INDEX,
    SHARD_INDEX,
    entry_file,
    huggingface_tensors,
    weight_files,
)
from nodewise.models.costs import weight_count
from nodewise.models.hf_config import read_architecture
from nodewise.models.rope import rope_warnings

_NEVER_READ = (".md", ".png", ".jpg", ".pdf", ".onnx", ".onnx_data", ".gguf", ".h5", ".msgpack")
_MEGATRONS = (folders.TRACKER, folders.RANK_FILE, ".metadata")
_OLDER_WEIGHTS = (".bin", ".pt", ".pth")


@dataclass(frozen=True)
class _Place:
    """A local folder or a hub repository."""

    folder: Path
    cache: Path
    repository: hub.Repository | None = None

    def names(self) -> list[str]:
        if self.repository:
            return self.repository.names
        return sorted(path.name for path in self.folder.iterdir() if path.is_file())

    def named_templates(self) -> dict[str, str]:
        folder = self.folder / folders.NAMED_TEMPLATES
        self.small_files(tuple(n for n in self.names() if n.startswith(f"{folder.name}/")))
        return {path.name: read_utf8(path) for path in sorted(folder.glob("*.jinja"))}

    def file(self, name: str) -> InputFile:
        if self.repository:
            return self.repository.file(name, self.cache)
        path = self.folder / name
        return InputFile(path=path, digest=input_digest(path, self.cache, "model"))

    def small_files(self, wanted: tuple[str, ...]) -> list[InputFile]:
        files = [self.file(name) for name in self.names() if name in wanted]
        for file in files:
            hub.fetch(file)
        return files


def _place(key: str, text: str, revision: str | None, cache: Path, run: Path | None) -> _Place:
    path = Path(text).expanduser()
    if path.is_dir():
        return _Place(path.resolve(), cache)
    if path.exists():
        raise UserError(f"{key}: {text} is a file. Give the folder that holds it.")
    if not hub.is_hub_id(text):
        raise UserError(f"{key}: there is no folder {path.absolute()}, and it is not a hub id.")
    try:
        repository = hub.pin("model", text, revision, cache, run)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    return _Place(repository.folder(cache), cache, repository)


def _place_for(config: Config, key: str, revision: str | None = None) -> _Place:
    return _place(key, config.value(key), revision, config.cache, config.results_dir / config.name)


def _places(config: Config) -> tuple[_Place, _Place]:
    """Of the weights, and of config.json."""
    source = assets = _place_for(config, "model.path", config.model.revision)
    key, text = "model.path", config.model.path
    has_no_other = source.repository and not entry_file(source.names())
    if has_no_other and any(Path(name).name in _MEGATRONS for name in source.names()):
        raise UserError(f"{key}: {text} is a Megatron checkpoint. Download it, and give that.")
    if config.model.config:
        if not folders.is_megatron(source.folder):
            raise UserError(f"model.config is for a Megatron checkpoint, which {text} is not.")
        key, text = "model.config", config.model.config
        assets = _place_for(config, key)
    elif folders.is_megatron(source.folder):
        assets = _Place(folders.assets_of(source.folder), config.cache)
    if "config.json" not in assets.names():
        hint = " It is an adapter: name it in lora.init, or merge it with nodewise convert."
        is_adapter = peft_files.CONFIG in assets.names()
        raise UserError(f"{key}: {text} has no config.json.{hint * is_adapter}")
    return source, assets


def fetch_assets(key: str, text: str, cache: Path) -> Path:
    """The folder with the config and tokenizer of a model, which may be the hub's."""
    place = _place(key, text, None, cache, run=None)
    place.small_files((*folders.CONFIG_FILES, *folders.TOKENIZER_FILES))
    place.named_templates()
    return place.folder


def fetch_model(key: str, text: str, revision: str | None, cache: Path) -> Path:
    """The folder with all of a Hugging Face model, which may be the hub's."""
    place = _place(key, text, revision, cache, run=None)
    if "config.json" not in place.names() or not entry_file(place.names()):
        raise UserError(
            f"{key}: {text} is not a Hugging Face model, with config.json and weights. Make one"
            " of a checkpoint or an adapter with nodewise convert."
        )
    settings = (*folders.CONFIG_FILES, *folders.TOKENIZER_FILES, *folders.PROCESSOR_FILES)
    place.small_files((*settings, SHARD_INDEX, BIN_INDEX))
    place.named_templates()
    for name in weight_files(place.folder, place.names(), text):
        if place.repository:
            hub.fetch(place.file(name))
    return place.folder


def resolve_architecture(config: Config) -> Architecture:
    """Needs no weights and no tokenizer, and writes nothing for a local model."""
    source, assets = _places(config)
    if assets.repository:
        assets.small_files(("config.json",))
    model = architecture_for(config, assets.folder / "config.json", _is_megatron(source))
    if model.is_outline and assets.repository and assets.small_files((SHARD_INDEX,)):
        return architecture_for(config, assets.folder / "config.json", is_megatron_checkpoint=False)
    return model


def _is_megatron(source: _Place) -> bool:
    if (is_lora := folders.is_of_lora(source.folder)) or folders.is_of_transformers(source.folder):
        maker = "a LoRA run" if is_lora else "the transformers backend"
        raise UserError(
            f"{source.folder} is a checkpoint of {maker}. Make a model of it with"
            " nodewise export or nodewise convert, and give that."
        )
    return folders.is_megatron(source.folder)


def resolve_model(config: Config) -> ModelSpec:
    cache, (source, assets) = config.cache, _places(config)
    is_mcore = _is_megatron(source)
    files = assets.small_files((*folders.CONFIG_FILES, SHARD_INDEX))
    is_ours, shape = config.train.engine == "mcore", None
    if is_ours:
        shape = architecture_for(config, assets.folder / "config.json", is_mcore)
    else:
        with contextlib.suppress(UserError):
            shape = read_architecture(assets.folder / "config.json")
    on_transformers = shape is not None and shape.backend == "transformers"
    if on_transformers:
        files += assets.small_files(folders.PROCESSOR_FILES)

    form: Literal["huggingface", "mcore", "random"]
    origin, seed = source.folder, None
    if config.model.init == "random":
        form, seed = "random", config.seed
    elif not is_ours:
        form = "huggingface"
        files += map(source.file, _all_needed(source.names(), {f.path.name for f in files}))
    elif is_mcore:
        form, origin = "mcore", folders.weights_of(source.folder)
        files += (source.file(str(path)) for path in folders.weight_paths(origin))
    else:
        form = "huggingface"
        if entry_file(source.names()) == BIN_INDEX:
            files += source.small_files((BIN_INDEX,))
        files += map(source.file, weight_files(source.folder, source.names(), config.model.path))
    digests = [file.digest for file in files]
    key = fingerprint([form, seed, digests, *["transformers"] * on_transformers])
    entry, warnings = cache / "models" / key, []
    # A trusted pickle needs torch and runs code, so it waits for the job that converts it.
    on_megatron = is_ours and not on_transformers
    if shape and on_megatron and not (entry.exists() or config.model.trust_pickle):
        if form == "mcore":
            contents = read_contents(origin, shape, Pickles())
            warnings = list(doubts(contents, shape, origin, bool(config.model.config)))
        elif form == "huggingface" and source.repository is None:
            huggingface_tensors(origin, shape, Pickles())
    if on_transformers and (verdict := read_verdict(entry)):
        warnings = verdict.warnings
    if shape and on_megatron:
        warnings += rope_warnings(json.loads(read_utf8(assets.folder / "config.json")))
        if shape.num_nextn_predict_layers and form != "random":
            warnings += untrained_warnings(stored_names(origin, form == "mcore"), shape)
    return ModelSpec(
        key=key,
        entry=entry,
        format=form,
        source=origin,
        assets=assets.folder,
        files=files,
        seed=seed,
        commit=source.repository.commit if source.repository else None,
        shape=shape,
        weights=weight_count(shape) if shape else _count_weights(assets.folder, files),
        is_config_named=bool(config.model.config),
        trust_pickle=config.model.trust_pickle,
        warnings=warnings,
    )


def _all_needed(names: list[str], known: set[str]) -> list[str]:
    """Another trainer may read any file, such as a processor's settings or the model's code."""
    spare = _NEVER_READ + _OLDER_WEIGHTS * any(name.endswith(".safetensors") for name in names)
    return [n for n in names if not (n in known or n.startswith(".") or n.endswith(spare))]


def _count_weights(folder: Path, files: list[InputFile]) -> int:
    """Roughly, at two bytes each. A single file that is yet to be fetched holds few."""
    indexed = read_users_json(folder / SHARD_INDEX).get("metadata", {}).get("total_size", 0)
    return max(int(indexed), sum(f.path.stat().st_size for f in files if f.path.exists())) // 2


class NoTokenizer(UserError):
    """The place that should hold a tokenizer has none of its files."""


def resolve_tokenizer(config: Config, model: ModelSpec) -> TokenizerSpec:
    if config.model.tokenizer:
        place = _place_for(config, "model.tokenizer")
    elif config.model.config:
        place = _place_for(config, "model.config")
    elif model.commit:
        place = _place_for(config, "model.path", model.commit)
    else:
        place = _Place(model.assets, config.cache)
    if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & set(place.names()):
        raise NoTokenizer(
            f"{config.model.tokenizer or config.model.config or config.model.path} has no"
            " tokenizer files. Set model.tokenizer to a folder or hub id that has them."
        )
    template = None
    if path := config.data.chat_template:
        try:
            template = read_text(path)
        except OSError as error:
            raise UserError(f"data.chat_template: cannot read {path}: {error}") from None
    # transformers reads config.json too, to choose the tokenizer's class.
    files = place.small_files((*folders.TOKENIZER_FILES, "config.json"))
    named = place.named_templates() if template is None else {}
    spec = TokenizerSpec(
        folder=place.folder, files=files, chat_template=template, named_templates=named
    )
    return _with_processor(spec, place, model) if has_vision_tower(model) else spec


def has_vision_tower(model: ModelSpec) -> bool:
    """As far as config.json can tell, and only for our own trainer."""
    config = read_users_json(model.assets / "config.json") if model.on_transformers else {}
    return config.get("vision_config") is not None


def _with_processor(tokenizer: TokenizerSpec, place: _Place, model: ModelSpec) -> TokenizerSpec:
    files, refusal = place.small_files(folders.PROCESSOR_FILES), None
    models = [file.digest for file in model.files if file.path.name in folders.PROCESSOR_FILES]
    if not models:
        refusal = f"{model.assets} has no {folders.PROCESSOR_FILES[0]}. Add the model's own"
    elif models != [file.digest for file in files]:
        refusal = "model.tokenizer does not have the model's own processor. Leave that key out"
    if refusal:
        return tokenizer.model_copy(update={"image_refusal": refusal})
    # A processor prefers this file, which a tokenizer does not read.
    template = read_users_json(place.folder / "chat_template.json").get("chat_template")
    own = {"files": tokenizer.files + files, "chat_template": tokenizer.chat_template or template}
    return tokenizer.model_copy(update=own | {"image_refusal": None})


def has_chat_template(tokenizer: TokenizerSpec) -> bool:
    return tokenizer.chat_template is not None or any(
        file.path.name.startswith("chat_template")
        or (file.path.name == "tokenizer_config.json" and b"{%" in file.path.read_bytes())
        for file in tokenizer.files
    )
