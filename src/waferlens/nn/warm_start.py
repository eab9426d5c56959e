"""Copy per-class weights from a parent model, the one that `from_model` names."""

import torch

from waferlens.datasets.samples import get_class_key
from waferlens.inference.model_directory import ModelDirectory


def copy_class_rows(
    weights: torch.Tensor, parent_weights: torch.Tensor, classes: list[str], parent_model: ModelDirectory
) -> None:
    """Copy the rows of the classes that both models have into `weights`. Both tensors have one row per class."""
    parent_keys = list(map(get_class_key, parent_model.card.classes))
    for index, key in enumerate(map(get_class_key, classes)):
        if key in parent_keys:
            weights[index] = parent_weights[parent_keys.index(key)]
