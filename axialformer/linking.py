"""Attention over listed pairs: the route from a layer's pair projection to a back end."""

from typing import Any

import torch
from torch import Tensor, nn

from axialformer import backends
from axialformer.backends import edges
from axialformer.dropout import Dropout
from axialformer.plain import is_plain
from axialformer.plan.checks import returned
from axialformer.plan.links import Listed
from axialformer.plan.modes import is_ordinary
from axialformer.plan.patterns import GAP, Links, Pattern
from axialformer.sublayer import check_like_weights


def attend(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    links: Links,
    features: Tensor | None,
    projection: Any,
    dropout: Dropout | None,
) -> Tensor:
    key, value = key.to(query.dtype), value.to(query.dtype)
    kernel, weight = backends.pair_kernel(name, query), None
    if features is not None:
        check_like_weights("the pairs' features", features, projection)
    if kernel is None:
        return edges.attend(query, *_for_each(key, value, links, features, projection), links, dropout)
    heads = (query.shape[1], 2, query.shape[2])
    if features is not None and is_plain(projection, nn.Linear) and is_ordinary(projection.weight):
        weight = projection.weight.view(*heads, features.shape[1])
        if (
            projection.bias is not None
        ):  # the keys' half is the same for all of a query's pairs, so it cancels
            value = value + projection.bias.view(heads)[:, 1].to(value.dtype)
    elif features is not None:  # an adapter or a hook must be called, so each pair gets a key of its own
        (key, value), features = _for_each(key, value, links, features, projection), None
        own = torch.arange(key.shape[0], device=key.device)
        links = links._replace(keys=own.where(links.keys != GAP, GAP))
    return kernel(query, key, value, links, features, weight, dropout)


def weights(
    query: Tensor, key: Tensor, pattern: Pattern, listed: Listed, features: Tensor | None, projection: Any
) -> Tensor:
    """Return ``(batch, group, heads, queries, keys)``, with 0 where no pair is listed."""
    keys, _ = _for_each(key, key, listed.links, features, projection)
    shares = edges.weights(query, keys, listed.links).to(query.dtype)
    whole = shares.new_zeros(*pattern.queries.rows.shape, pattern.keys.rows.shape[2] + 1, query.shape[1])
    return whole.index_put(listed.places, shares)[:, :, :, :-1].movedim(4, 2)


def _for_each(
    key: Tensor, value: Tensor, links: Links, features: Tensor | None, projection: Any
) -> tuple[Tensor, Tensor]:
    keys, values = edges.gathered(key, links.keys), edges.gathered(value, links.keys)
    if features is None:
        return keys, values
    added = (
        returned(projection, projection(features), features)
        .index_select(0, links.order)
        .unflatten(1, (key.shape[1], 2, key.shape[2]))
    )
    return keys + added[:, :, 0], values + added[:, :, 1]
