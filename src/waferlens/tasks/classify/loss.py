"""The cross-entropy loss of an ensemble of classifier heads."""

from torch import Tensor
from torch.nn import functional


def compute_loss(logits: Tensor, labels: Tensor, member_mask: Tensor, label_smoothing: float) -> Tensor:
    """Average the cross-entropy losses, which are computed separately for each head of each member.

    `logits` is images x members x heads x classes. `member_mask` is images x members, and is 1 where the member
    trains on the image.
    """
    targets = labels[:, None, None].expand(logits.shape[:3])
    losses = functional.cross_entropy(logits.movedim(3, 1), targets, reduction="none", label_smoothing=label_smoothing)
    return (losses.mean(dim=2) * member_mask).sum() / member_mask.sum().clamp(min=1)
