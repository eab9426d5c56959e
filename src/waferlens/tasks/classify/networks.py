"""Classifier networks: an encoder's feature grid goes through a head, which gives logits and class activation maps.

A head's `forward` returns logits of shape batch x members x heads x classes. `compute_logits_and_maps` also returns
maps of shape batch x members x classes x height x width, in logits relative to the clean classes. The first dimension
of every parameter whose name starts with `class_` is the class.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from safetensors.torch import load
from torch import nn
from torch.nn import functional

from waferlens.inference.model_directory import WEIGHTS_FILE, ModelDirectory
from waferlens.nn.encoders import Encoder
from waferlens.nn.warm_start import copy_class_rows

IS_MAP_BY_OUTPUT = {"logits": False, "maps": True, "features": True}

_HIDDEN_WIDTH = 96
_FEATURE_DROPOUT = 0.4
_PEAK_SHARPNESS = 4.0  # the inverse temperature of log-mean-exp pooling


class ClassifierHead(nn.Module):
    def __init__(self, clean_mask: Sequence[bool]) -> None:
        super().__init__()
        self.clean: torch.Tensor
        self.contrast: torch.Tensor
        clean = torch.tensor(clean_mask, dtype=torch.float32)
        baseline = clean if any(clean_mask) else torch.ones(len(clean_mask))
        self.register_buffer("clean", clean, persistent=False)
        # Subtracts the mean of the clean classes from each class; without a clean class, the mean of all classes.
        self.register_buffer("contrast", torch.eye(len(clean_mask)) - baseline / baseline.sum(), persistent=False)

    def compute_logits_and_maps(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError


class PatchHeads(ClassifierHead):
    """Three pooling heads on frozen features for each ensemble member. One matrix product serves all members.

    The peak head takes a soft maximum of per-cell logits, which finds a small defect from few examples.
    The attention head learns a weight for each cell, which separates similar defects.
    The mean head averages all cells, which recognizes defects that cover the whole image.
    """

    def __init__(self, feature_count: int, clean_mask: Sequence[bool], member_count: int) -> None:
        super().__init__(clean_mask)
        class_count = len(clean_mask)
        hidden_weights = torch.randn(member_count, _HIDDEN_WIDTH, feature_count) / (2 * math.sqrt(feature_count))
        self.hidden = nn.Parameter(hidden_weights)
        self.hidden_bias = nn.Parameter(torch.zeros(member_count * _HIDDEN_WIDTH))
        self.attention = nn.Parameter(torch.randn(member_count, _HIDDEN_WIDTH) / 100)
        self.class_values = nn.Parameter(torch.randn(class_count, member_count, _HIDDEN_WIDTH) / 100)
        self.class_peaks = nn.Parameter(torch.zeros(class_count, member_count, feature_count))
        self.class_means = nn.Parameter(torch.zeros(class_count, member_count, feature_count))
        self.class_biases = nn.Parameter(torch.zeros(class_count, member_count, 3))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        logits, _ = self._pool_features(features)
        return logits

    def compute_logits_and_maps(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits, cell_logits = self._pool_features(features)
        class_count, member_count, _ = self.class_biases.shape
        peak_biases = self.class_biases[..., 0].T[..., None]  # members x classes x 1
        maps = self.contrast @ (cell_logits + peak_biases)
        return logits, maps.reshape(-1, member_count, class_count, *features.shape[2:])

    def _pool_features(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits, and the peak head's cell logits of shape batch x members x classes x cells."""
        class_count, member_count, feature_count = self.class_peaks.shape
        tokens = features.flatten(2).transpose(1, 2)  # batch x cells x features
        batch_size = tokens.shape[0]
        # Each member has its own dropout mask. It is applied to the weights, which are far smaller than the batch.
        dropout_mask = functional.dropout(torch.ones_like(self.hidden[:, :1]), _FEATURE_DROPOUT, self.training)

        # A clean image is one without evidence of a defect, so the clean classes get no cell logits.
        peak_weights = (self.class_peaks * (1 - self.clean)[:, None, None]).transpose(0, 1) * dropout_mask
        cell_logits = functional.linear(tokens, peak_weights.flatten(0, 1)).float()
        cell_logits = cell_logits.transpose(1, 2).reshape(batch_size, member_count, class_count, -1)
        max_logits = cell_logits.amax(dim=3, keepdim=True)
        log_mean_exp = ((cell_logits - max_logits) * _PEAK_SHARPNESS).exp().mean(dim=3).log()
        peak_logits = max_logits[..., 0] + log_mean_exp / _PEAK_SHARPNESS

        hidden = functional.linear(tokens, (self.hidden * dropout_mask).flatten(0, 1), self.hidden_bias).relu()
        hidden = hidden.reshape(batch_size, -1, member_count, _HIDDEN_WIDTH)
        attention_weights = (hidden * self.attention.to(hidden.dtype)).sum(dim=3, keepdim=True).softmax(dim=1)
        attended = (hidden * attention_weights.to(hidden.dtype)).sum(dim=1).float()  # batch x members x hidden
        attention_logits = (attended[:, :, None] * self.class_values.transpose(0, 1)).sum(dim=3)

        mean_weights = (self.class_means.transpose(0, 1) * dropout_mask).reshape(-1, feature_count)
        mean_logits = functional.linear(tokens.mean(dim=1), mean_weights).float()
        mean_logits = mean_logits.reshape(batch_size, member_count, class_count)

        logits = torch.stack([peak_logits, attention_logits, mean_logits], dim=2) + self.class_biases.permute(1, 2, 0)
        return logits, cell_logits


class DenseHead(ClassifierHead):
    """Global average pooling, then one linear layer for each (width, dropout) in `hidden_layers`.

    With `use_batch_norm`, a batch norm precedes each hidden layer.
    """

    def __init__(
        self,
        feature_count: int,
        clean_mask: Sequence[bool],
        hidden_layers: Sequence[tuple[int, float]],
        use_batch_norm: bool,
    ) -> None:
        super().__init__(clean_mask)
        self.layers = nn.Sequential()
        input_width = feature_count
        for output_width, dropout in hidden_layers:
            norm = nn.BatchNorm1d(input_width) if use_batch_norm else nn.Identity()
            self.layers.extend([norm, nn.Linear(input_width, output_width), nn.ReLU(), nn.Dropout(dropout)])
            input_width = output_width
        self.class_output = nn.Linear(input_width, len(clean_mask))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.class_output(self.layers(features.mean(dim=(2, 3))))
        return logits[:, None, None]

    def compute_logits_and_maps(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Weight the features by the head's gradient, which has a closed form once the active ReLUs are known."""
        pooled = features.mean(dim=(2, 3))
        activations = [pooled]
        layer: Any
        for layer in self.layers:
            activations.append(layer(activations[-1]))
        logits = self.class_output(activations[-1])

        gradient = (self.contrast @ self.class_output.weight)[None]
        for layer, layer_input in zip(reversed(self.layers), reversed(activations[:-1]), strict=True):
            if isinstance(layer, nn.ReLU):
                gradient = gradient * (layer_input > 0)[:, None]
            elif isinstance(layer, nn.Linear):
                # Negated twice, because OpenVINO confuses a square matrix with its transpose if a graph uses both.
                gradient = -gradient @ -layer.weight
            elif isinstance(layer, nn.BatchNorm1d):
                gradient = gradient * (layer.weight * (layer.get_buffer("running_var") + layer.eps).rsqrt())
        # The mean of each map equals the class's logit relative to the clean classes.
        maps = gradient @ (features.flatten(2) - pooled[..., None]) + (logits @ self.contrast.T)[..., None]
        return logits[:, None, None], maps.reshape(-1, 1, len(self.contrast), *features.shape[2:])


class Classifier(nn.Module):
    """The network for training, which maps images to logits."""

    def __init__(self, encoder: Encoder, head: ClassifierHead) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.feature_mean: torch.Tensor
        self.feature_gain: torch.Tensor
        self.register_buffer("feature_mean", torch.zeros(encoder.feature_count, 1, 1))
        self.register_buffer("feature_gain", torch.ones(encoder.feature_count, 1, 1))

    def extract_features(self, images: torch.Tensor) -> torch.Tensor:
        standardized: torch.Tensor = (self.encoder(images) - self.feature_mean) * self.feature_gain
        return standardized

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.extract_features(images))
        return logits


class ActivationMapClassifier(nn.Module):
    """The network for inspection, which maps images to the outputs in `IS_MAP_BY_OUTPUT`."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        self.eval()

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = self.classifier.extract_features(images)
        logits, maps = self.classifier.head.compute_logits_and_maps(features)
        return logits, maps, features


class PlainCnnEncoder(Encoder):
    """A plain convolutional network that is trained from random weights."""

    stride = 8
    is_pretrained = False

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        self.feature_widths = [256]
        for stage_widths in ((channel_count, 32), (32, 64), (64, 128, 128), (128, 256, 256)):
            for input_width, output_width in pairwise(stage_widths):
                convolution = nn.Conv2d(input_width, output_width, 3, padding=1, bias=False)
                self.layers.extend([convolution, nn.BatchNorm2d(output_width), nn.ReLU(inplace=True)])
            self.layers.append(nn.MaxPool2d(2))
        del self.layers[-1]  # the last stage is not pooled

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.layers(images)
        return features


def load_parent_weights(classifier: Classifier, classes: list[str], parent_model: ModelDirectory) -> None:
    """Load the weights of `parent_model`. Per-class rows are copied only for the classes that both models have."""
    stored_weights = load(parent_model.read_file(WEIGHTS_FILE))
    weights = {name.removeprefix("classifier."): tensor for name, tensor in stored_weights.items()}
    for name, tensor in classifier.state_dict().items():
        if name.startswith("head.class_"):
            copy_class_rows(tensor, weights[name], classes, parent_model)
            weights[name] = tensor
    classifier.load_state_dict(weights)
