"""The segmentation loss: cross-entropy and Dice on the defect mask, cross-entropy on each block's class."""

import torch
from torch.nn import functional

from waferlens.tasks.segment.postprocess import BLOCK_SIZE

_CLASS_LOSS_WEIGHT = 0.2
# In pixels.
_DICE_SMOOTHING = 4.0
_SMALL_DEFECT_AREA = 60.0


def compute_loss(
    outputs: torch.Tensor, coverage: torch.Tensor, classes: torch.Tensor, loss_name: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the loss, and each block's highest defect probability if no labelled defect is near it, else 0.

    `coverage` is crops x 16 x rows x columns, and `classes` is crops x rows x columns.
    """
    defect_logits = outputs[:, : BLOCK_SIZE**2]
    class_logits = outputs[:, BLOCK_SIZE**2 :]
    probabilities = defect_logits.sigmoid()
    label_areas = coverage.sum(dim=(1, 2, 3))
    has_defect = (label_areas > 0).float()
    defective_crop_count = has_defect.sum().clamp(min=1)

    loss = outputs.new_zeros(())
    if loss_name != "dice":
        loss = loss + functional.binary_cross_entropy_with_logits(defect_logits, coverage)
    if loss_name != "cross_entropy":
        # Dice is computed per crop, so that a small defect has the same weight as a large one.
        intersections = (probabilities * coverage).sum(dim=(1, 2, 3))
        predicted_areas = probabilities.sum(dim=(1, 2, 3))
        dice_losses = 1 - (2 * intersections + _DICE_SMOOTHING) / (predicted_areas + label_areas + _DICE_SMOOTHING)
        # Dice is undefined for a clean crop. Its predicted area is penalized as if the crop had a small defect.
        clean_losses = predicted_areas / (predicted_areas + _SMALL_DEFECT_AREA)
        crop_losses = dice_losses * has_defect + clean_losses * (1 - has_defect)
        loss = loss + crop_losses.sum() / defective_crop_count

    block_coverage = coverage.sum(dim=1)
    class_count = class_logits.shape[1]
    if class_count > 1:
        classes = classes.clamp(max=class_count - 1)  # the class of a barely covered block may have been rounded up
        block_losses = (
            functional.cross_entropy(class_logits, classes, ignore_index=-1, reduction="none") * block_coverage
        )
        class_losses = block_losses.sum(dim=(1, 2)) / label_areas.clamp(min=1)
        loss = loss + _CLASS_LOSS_WEIGHT * class_losses.sum() / defective_crop_count

    is_far_from_defects = functional.max_pool2d(block_coverage, 5, 1, 2) == 0
    return loss, probabilities.detach().amax(dim=1) * is_far_from_defects
