"""Reading and writing the files of a model directory."""

import hashlib
import json
import re
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from waferlens.core.errors import InputError, UsageError
from waferlens.core.settings import Precision, format_validation_error
from waferlens.formats.files import read_text
from waferlens.formats.storage import replace_files, write_atomically
from waferlens.inference.card import MODEL_FORMAT_VERSION, ModelCard

CARD_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
IMAGE_DIGESTS_FILE = "seen.json"
HELD_OUT_FILE = "held_out.safetensors"
FEATURE_GATE_FILE = "gate.safetensors"
CONTEXT_GRAPH_FILE = "context.onnx"
CONTEXT_WEIGHTS_FILE = "context.safetensors"
GRAPH_FILES: dict[Precision, str] = {"f32": "network.onnx", "bf16": "network.onnx", "int8": "network.int8.onnx"}
MODEL_FILES = (
    CARD_FILE,
    WEIGHTS_FILE,
    IMAGE_DIGESTS_FILE,
    HELD_OUT_FILE,
    FEATURE_GATE_FILE,
    CONTEXT_GRAPH_FILE,
    CONTEXT_WEIGHTS_FILE,
    *GRAPH_FILES.values(),
)
STAGING_DIRECTORY = ".training"
CHECKPOINT_FILE = f"{STAGING_DIRECTORY}/checkpoint.pt"
IMAGES_READ_FILE = f"{STAGING_DIRECTORY}/images_read.txt"


@dataclass(frozen=True)
class ModelDirectory:
    path: Path
    card: ModelCard
    identities: tuple[str, str] = ("", "")  # the current hash, and that of release 0.4.0; see `_compute_identity`

    @classmethod
    def open(cls, path: str | Path) -> ModelDirectory:
        path = Path(path)
        card_path = path / CARD_FILE
        if not card_path.is_file():
            message = f"{path} is not a model: it has no {CARD_FILE}."
            if path.suffix == ".toml":
                message += " A recipe cannot be used here; specify one of its model directories."
            elif (path / CHECKPOINT_FILE).exists():
                message += " Its training is unfinished: train again with --resume."
            raise UsageError(message)
        try:
            values = json.loads(read_text(card_path))
            if values["format_version"] > MODEL_FORMAT_VERSION:
                raise UsageError(f"{path} has model format {values['format_version']}; upgrade WaferLens to open it.")
            card = ModelCard.model_validate(values)
            identities = (
                _compute_identity(values, omitted_format_version=5),
                _compute_identity(values, omitted_format_version=4),
            )
        except (InputError, ValueError, KeyError, TypeError) as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else repr(error)
            raise UsageError(f"{card_path} is damaged: {cause}") from None
        return cls(path, card, identities)

    def read_file(self, name: str) -> bytes:
        file_path = self.path / name
        try:
            content = file_path.read_bytes()
        except OSError as error:
            raise UsageError(f"The model is incomplete: {file_path}: {error.strerror}.") from None
        if zlib.crc32(content) != self.card.checksums.get(name):
            raise UsageError(
                f"{file_path} is damaged, or belongs to another model: its checksum does not match {CARD_FILE}."
            )
        return content


def write_model(path: Path, card: ModelCard, files: Mapping[str, bytes]) -> None:
    """Write all files to a staging directory, then move them into `path`.

    The card is moved last, because a directory counts as a model only once it has a card.
    """
    checksums = {name: zlib.crc32(content) for name, content in files.items()}
    card = card.model_copy(update={"checksums": checksums})
    contents = {**files, CARD_FILE: _serialize_card(card)}
    staging_directory = path / STAGING_DIRECTORY
    for name, content in contents.items():
        (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(staging_directory / name, content)
    replaced_names = (*MODEL_FILES, *_list_member_files(path), *contents)  # the old card is moved aside first
    with replace_files(path, replaced_names):
        for name in contents:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).replace(path / name)
    shutil.rmtree(staging_directory)


def update_training_settings(model_directory: ModelDirectory, values: Mapping[str, object]) -> None:
    """Update the training settings in the stored card, which later commands apply."""
    card = model_directory.card
    settings = card.training.settings | dict(values)
    training = card.training.model_copy(update={"settings": settings})
    card = card.model_copy(update={"training": training})
    write_atomically(model_directory.path / CARD_FILE, _serialize_card(card))


def _serialize_card(card: ModelCard) -> bytes:
    return card.model_dump_json(indent=1).encode()


def _compute_identity(card: dict[str, Any], omitted_format_version: int) -> str:
    """Hash the stored card, omitting a fixed list of default values.

    Runs and workspaces store this hash, so it must never change for a stored card. It is therefore independent of
    the classes that parse the card. Releases 0.4.0 and 0.5.0 each omitted their own format version.
    """

    def omit_defaults(values: dict[str, Any], **defaults: object) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in defaults or value != defaults[key]}

    preprocessing = omit_defaults(card["preprocessing"], pixel_size_nm=None, fit=None, references=False, die_map=False)
    if "fit" in preprocessing:
        preprocessing["fit"] = omit_defaults(preprocessing["fit"], offset=0)
    history = [omit_defaults(entry, figures={}) for entry in card["training"]["history"]]
    training = card["training"] | {"history": history}
    hashed_values = omit_defaults(card, format_version=omitted_format_version, checksums={})
    hashed_values |= {"preprocessing": preprocessing, "training": training}
    return hashlib.sha256(to_json(hashed_values)).hexdigest()[:16]


def _list_member_files(path: Path) -> list[str]:
    """Return the member files that the card in `path` lists, if it is an ensemble's."""
    try:
        checksums = ModelDirectory.open(path).card.checksums
    except UsageError:
        return []
    return [name for name in checksums if re.fullmatch(r"members/\d+/\w[\w.]*", name)]
