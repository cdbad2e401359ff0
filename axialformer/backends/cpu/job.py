"""The two records that every kernel takes: the call, and one thread's room to work in.

An address counts float32s, not bytes, so that ``matrix + row * stride`` is a row. Address 0 means "none".
"""

from ctypes import Structure, c_float, c_int64

# What stands between a sublayer's two products.
NOTHING, GELU, RELU, SELF, CROSS = range(5)
# What the threads do when they are called: cut tasks and pack weights, run the tasks, add up their sums.
PREPARE, RUN, ADD_UP = range(3)
TASK_ROWS = 192  # that a thread takes at a time


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names.split()]


class Strided(Structure):
    """A tensor's address and strides, with 0 where it broadcasts."""

    _fields_ = _integers("at batch group head row column")


class Weights(Structure):
    """A linear layer. Its panels lie in the job's memory, and its gradients in a room's sums."""

    _fields_ = _integers(
        "weight bias inputs outputs packed packed_back weight_grad bias_grad learns_weight learns_bias"
    )


class Room(Structure):
    """A thread's buffers. A stage that is left out has one buffer for its input and its output."""

    _fields_ = _integers(
        # For each row of a task.
        "rows sequences positions normed projected mixed update projected_grad mixed_grad "
        # For each key of a sequence.
        "key_rows key_positions keys keys_grad bias spoiled "
        # For a tile of queries, which lie along the lanes.
        "queries gradients scores scores_grad first end peak total decay baseline draws "
        "column_draws ones few "
        # Not buffers: the sequence at hand, and this thread's copy of each gradient that threads share.
        "batch group key key_grad key_count hides spoils latest_first earliest_end part sums"
    )


class Job(Structure):
    """One pass over one sublayer: norm, first product, core, second product, dropout and residual."""

    _fields_ = [
        *_integers("core residual heads head_size groups sequences length key_length"),
        # Columns of each buffer, and the strides of their rows.
        *_integers("width projected_width mixed_width result_width"),
        *_integers("normed_row projected_row mixed_row result_row key_row query_head key_head"),
        *[
            (name, Strided)
            for name in ("x", "key", "value", "query_rows", "key_rows", "first", "end", "bias")
        ],
        # With ``own_keys`` beside others, as in a step, the rows' keys and values are written among those.
        *_integers("own_keys first_own_key reads turns seed weight_threshold update_threshold"),
        *[(name, c_float) for name in ("weight_gain", "update_gain", "scale", "epsilon")],
        *_integers("norm_weight norm_bias"),
        ("inward", Weights),
        ("outward", Weights),
        *_integers("result mixed statistics"),
        *_integers(
            "backwards result_grad x_grad keys_grad sums weights_size norm_weight_grad norm_bias_grad"
        ),
        ("bias_grad", Strided),
        # From one thread's copy of a gradient to the next one's.
        *_integers("weights_part keys_part bias_part"),
        # A task is about ``task_rows`` rows: whole sequences, unless the job ``splits`` long ones.
        *_integers("lone packs task_rows splits pair_cost task_count task_starts task_costs parts"),
        # Tasks, panels, the sums of all parts but the first, and rooms are at offsets in ``memory``.
        *_integers("phase team memory memory_size other_sums rooms room_size claimed_rooms claimed_work"),
        ("room", Room),
    ]


class Role(Structure):
    """Queries with keys, or the result's gradient with values, and their half of the pairs' projection."""

    _fields_ = [("reader", Strided), ("held", Strided), *_integers("weight transposed weight_grad held_grad")]


class PairRoom(Structure):
    _fields_ = _integers(
        # For each link of a query; for each query of a chunk; for each head.
        "links features shares weights scores_grad absorbed absorbed_grad pooled pooled_grad draws "
        # Not buffers: the links of the query at hand, and this thread's copy of the shared gradients.
        "count part"
    )


class PairJob(Structure):
    """One pass of attention over listed pairs. In backward, ``result`` is the queries' gradient."""

    _fields_ = [
        *_integers("rows heads head_size pair_dim head_row feature_row transposed_row"),
        *_integers("offsets keys order features result features_grad bias_grad seed threshold"),
        ("gain", c_float),
        ("scale", c_float),
        ("bias", Strided),
        ("asking", Role),
        ("giving", Role),
        *_integers("held_part weight_part parts rooms room_size claimed_rooms claimed_work"),
        ("room", PairRoom),
    ]
