"""Summarise the silence with which Whisper fills its window, so that a file need not compute it.

The model cannot simply do without it: its attentions rest on silent positions, and then a text never ends. But those
positions hardly depend on the speech before them. So their keys and values are stored, in a few clusters.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch

from slimgate.core.data.sequences import SequenceRules
from slimgate.core.runtimes.rebuilt.parts import MARGIN, SHORTEST_WINDOW, SILENT_KEYS, Silence, attentions_to_source
from slimgate.core.serving.audio import log_mel
from slimgate.core.serving.whisper import FRAMES_PER_POSITION
from slimgate.core.structure.rebuilt.transformer import Cache

_LONGEST_SPEECH = 0.5  # This is a share of the window.


@torch.no_grad()
def summarise_silence(model: Any, recordings: list[np.ndarray], rules: SequenceRules) -> dict[str, Silence]:
    """The recordings are cut to rising lengths, so that every position is silent after at least one."""
    attentions, device = attentions_to_source(model), model.head.weight.device
    positions, samples_per_position = rules.window_frames // FRAMES_PER_POSITION, FRAMES_PER_POSITION * rules.hop_length
    shortest = min(SHORTEST_WINDOW - MARGIN, positions // 4)
    lengths = np.geomspace(shortest, _LONGEST_SPEECH * positions, len(recordings))

    sums = dict.fromkeys(attentions, torch.zeros(()))
    counts = torch.zeros(positions, 1)
    for recording, length in zip(recordings, lengths, strict=True):
        speech = recording[: round(length) * samples_per_position]
        cache: Cache = {}
        context = model.encode(torch.from_numpy(log_mel(speech, dict(rules)))[None].to(device), cache=cache)
        # A position that no recording leaves silent lies inside every window, and any value will do for it.
        is_silent = torch.arange(positions)[:, None] >= math.ceil(len(speech) / samples_per_position) + MARGIN
        weight = is_silent.float().clamp_min(1e-6)
        for name, attention in attentions.items():
            pair = attention.keys_and_values(context.source) if attention.is_cross else cache[attention]
            sums[name] = sums[name] + weight * torch.cat(pair).cpu()
        counts += weight
    return {name: _clustered(*(total / counts)) for name, total in sums.items()}


def _clustered(keys: torch.Tensor, values: torch.Tensor) -> Silence:
    """Takes (head, position, channel). Positions with like keys get like attention, so their mean stands for them."""
    from sklearn.cluster import KMeans

    count = min(SILENT_KEYS, keys.shape[1])
    with warnings.catch_warnings(action="ignore"):  # A head may have fewer distinct keys than that.
        labels = [KMeans(count, n_init=1, max_iter=10, random_state=0).fit(head.numpy()).labels_ for head in keys]
    clusters = torch.from_numpy(np.stack(labels)).long()
    members = torch.nn.functional.one_hot(clusters, count).transpose(1, 2).float()
    shares = members / members.sum(2, keepdim=True).clamp_min(1)
    return Silence(shares @ keys, shares @ values, clusters)
