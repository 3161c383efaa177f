"""Action masks as rows of flags: one for each value of each column of the action.

That is sb3-contrib's layout. A row with no flag set stands for a mask that is not known.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mbrl_il.errors import InputError
from mbrl_il.randomness import Rng, derive_rng, uniform
from mbrl_il.spaces import Codec


def encode_mask(mask: Any, actions: Codec) -> np.ndarray:
    """A fresh array of flags: [width] for one mask, or [B, width] for a batch.

    It also takes Gymnasium's form for a `MultiDiscrete`, which is one array for each column.
    """
    width = _width(actions)
    if isinstance(mask, tuple | list) and len(mask) == actions.width:
        with suppress(TypeError):  # its parts are numbers
            if tuple(map(len, mask)) == actions.sizes and actions.width > 1:
                mask = [flag for part in mask for flag in part]
    try:
        given = np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask)
        flags = given.astype(bool)
    except (TypeError, ValueError):
        raise InputError(f"An action mask must be an array of {width} flags.") from None
    if given.ndim not in (1, 2) or given.shape[-1] != width:
        each = "each action" if actions.width == 1 else "each value of each column in turn"
        raise InputError(
            f"An action mask for {actions.space} has {width} flags, one for {each}. This one has "
            f"the shape {given.shape}."
        )
    if given.dtype != bool and not (given == flags).all():
        raise InputError(
            f"An action mask holds 1 or True for a legal action, and 0 or False for any other, "
            f"not {given[given != flags][0]}."
        )
    return flags


def stack_masks(masks: Sequence[np.ndarray | None], actions: Codec) -> Tensor | None:
    """Single masks as rows. It is None if none of them is known."""
    if all(mask is None for mask in masks):
        return None
    unknown = np.zeros(sum(actions.sizes), bool)
    rows = np.vstack([unknown if mask is None else mask for mask in masks])
    return torch.from_numpy(rows).to(actions.device)


def example_masks(n: int, actions: Codec) -> Tensor:
    """Masks of all sorts, to try a policy on."""
    return uniform((n, _width(actions)), derive_rng(0, device=actions.device)) < 0.6


def offers_choice(mask: np.ndarray, actions: Codec) -> np.ndarray | np.bool_:
    """Whether each mask leaves a legal value in every column."""
    firsts = np.cumsum((0, *actions.sizes[:-1]))
    return np.logical_or.reduceat(mask, firsts, axis=-1).all(-1)


def of_action(per_flag: Tensor, action: Tensor, actions: Codec) -> Tensor:
    """From a number for each flag [B, width], those of the values in `action`: [B, columns]."""
    parts, digits = per_flag.split(actions.sizes, 1), (action - actions.low).long()
    return torch.cat([part.gather(1, digits[:, i : i + 1]) for i, part in enumerate(parts)], 1)


def joint(per_flag: Tensor, actions: Codec) -> Tensor:
    """The product over the columns, for every action in the order of `Codec.index`: [B, count]."""
    whole, *others = per_flag.split(actions.sizes, 1)
    for part in others:
        first, second = whole[:, :, None], part[:, None]
        whole = (first & second if part.dtype == torch.bool else first * second).flatten(1)
    return whole


def best_legal(wished: Tensor, mask: Tensor, scores: Tensor, actions: Codec) -> Tensor:
    """`wished` where `mask` allows it, and elsewhere the legal action with the highest score.

    `scores` is [B, actions.count]. Or it is [B, columns, largest size], and then each column is
    chosen on its own.
    """

    def best(scores: Tensor, legal: Tensor) -> Tensor:
        return torch.where(legal, scores.clamp(min=-1e38), -torch.inf).argmax(1)

    allowed = of_action(mask.float(), wished, actions)
    if scores.dim() == 2:
        other = actions.rows(best(scores, joint(mask, actions)))
        return torch.where(allowed.amin(1, keepdim=True) > 0, wished, other)
    parts = enumerate(zip(mask.split(actions.sizes, 1), actions.sizes, strict=True))
    other = torch.stack([best(scores[:, i, :size], part) for i, (part, size) in parts], 1)
    return torch.where(allowed > 0, wished, other + actions.low)


def first_legal(wished: Tensor, mask: Tensor, actions: Codec) -> Tensor:
    """`wished`, with each masked column at its lowest legal value."""
    scores = torch.zeros_like(wished)[:, :, None].expand(-1, -1, max(actions.sizes))
    return best_legal(wished, mask, scores, actions)


def any_legal(wished: Tensor, mask: Tensor, actions: Codec, rng: Rng) -> Tensor:
    """`wished`, with each masked column at a legal value drawn uniformly."""
    return best_legal(wished, mask, uniform((*wished.shape, max(actions.sizes)), rng), actions)


def _width(actions: Codec) -> int:
    if not actions.finite:
        raise InputError(f"Only discrete actions can be masked, not those of {actions.space}.")
    return sum(actions.sizes)
