"""Locate and load pretrained backbones, by timm name or from a local directory."""

import json
import logging
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from torch import nn

from waferlens.core.errors import InputError, UsageError, format_unknown_name
from waferlens.formats.files import read_text

_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
_HUB_TIMEOUT_SECONDS = 8
# Matrices that map the channels of an image and its reference to RGB, by channel count. The difference from the
# reference becomes a tint, so that pretrained color filters respond to it from the first training step.
_PAIR_TO_RGB = {
    2: [[2, -1], [1, 0], [0, 1]],
    4: [[1.299, 0.587, 0.114, -1], [0, 1, 0, 0], [-0.299, -0.587, 0.886, 1]],
}


@dataclass(frozen=True)
class Backbone:
    architecture: str
    weights_path: Path


def find_backbone(name_or_directory: str) -> Backbone:
    """Locate a backbone's weights. A connection is opened only if they are not on disk yet."""
    if Path(name_or_directory).is_dir():
        return _read_backbone_directory(Path(name_or_directory))
    name = name_or_directory
    tagged_names = timm.list_pretrained()
    if name not in tagged_names and name not in timm.list_models(pretrained=True, include_tags=False):
        message = format_unknown_name("backbone (a directory or a timm name)", name, tagged_names)
        raise UsageError(message.split(" Choose")[0])  # timm has too many names to list
    repository = str(timm.get_pretrained_cfg(name).hf_hub_id)  # type: ignore[union-attr]
    cached_path = try_to_load_from_cache(repository, _WEIGHTS_FILE)
    weights_path = cached_path if isinstance(cached_path, str) else _download_weights(repository)
    return Backbone(name, Path(weights_path))


def create_timm_model(architecture: str, channels: int, weights_path: Path | None, **options: Any) -> nn.Module:
    logging.getLogger("timm").setLevel(logging.ERROR)  # timm warns about the unused weights of the classifier head
    has_reference = channels in _PAIR_TO_RGB
    try:
        network = timm.create_model(
            architecture,
            pretrained=weights_path is not None,
            pretrained_cfg_overlay={"file": str(weights_path)} if weights_path else None,
            in_chans=3 if has_reference else channels,
            **options,
        )
    except Exception as error:  # timm and safetensors raise many exception types
        raise UsageError(f"The backbone {architecture} cannot be loaded: {error}") from error
    if has_reference:
        stem = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
        pair_to_rgb = stem.weight.new_tensor(_PAIR_TO_RGB[channels])
        stem.weight = nn.Parameter(torch.einsum("ochw,cp->ophw", stem.weight, pair_to_rgb))
        stem.in_channels = channels
    return network


def create_backbone_network(
    architecture: str, channels: int, strides: list[int], weights_path: Path | None
) -> tuple[nn.Module, list[int]]:
    """Return a module that outputs one feature map for each of `strides`, and the channel counts of those maps."""
    stage_indices = [stride.bit_length() - 2 for stride in strides]
    network: Any = create_timm_model(
        architecture, channels, weights_path, features_only=True, out_indices=stage_indices
    )
    if network.feature_info.reduction() != strides:
        raise UsageError(
            f"The backbone {architecture} does not have feature maps at strides 2 to 32. "
            "Choose one that does, such as a ResNet."
        )
    return network, network.feature_info.channels()


def _read_backbone_directory(directory: Path) -> Backbone:
    try:
        architecture = str(json.loads(read_text(directory / _CONFIG_FILE))["architecture"])
    except InputError, ValueError, KeyError, TypeError:
        architecture = ""
    weights_path = directory / _WEIGHTS_FILE
    if not timm.is_model(architecture) or not weights_path.is_file():
        raise UsageError(
            f"The backbone directory {directory} must contain the {_CONFIG_FILE} and {_WEIGHTS_FILE} of a timm model."
        )
    return Backbone(architecture, weights_path)


def _download_weights(repository: str) -> str:
    # The hub client reads the environment variable once, on import, and the user's program may have imported it.
    hub_constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        _probe_hub(repository)
        return hf_hub_download(repository, _WEIGHTS_FILE)
    except Exception as error:  # the client raises its own exception types, and those of its HTTP library
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UsageError(
            f"The backbone {repository} is not on this computer and could not be downloaded ({cause}). "
            f"On a connected computer, save {_CONFIG_FILE} and {_WEIGHTS_FILE} from "
            f"https://huggingface.co/{repository} into a directory, copy it here, and pass it as --backbone DIRECTORY."
        ) from error


def _probe_hub(repository: str) -> None:
    """Fail within seconds on a closed network, where the client retries for minutes and DNS has no timeout."""
    response: Future[object] = Future()

    def request_metadata() -> None:
        try:
            url = hf_hub_url(repository, _WEIGHTS_FILE)
            response.set_result(get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS))
        except Exception as error:
            response.set_exception(error)

    # A daemon thread, since an executor would keep the process alive until a hanging request ends.
    threading.Thread(target=request_metadata, daemon=True).start()
    if not wait([response], _HUB_TIMEOUT_SECONDS).done:
        raise TimeoutError(f"no response within {_HUB_TIMEOUT_SECONDS} seconds")
    response.result()
