"""`staged.debug.print`."""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.ir.sizes import most
from staged.ir.tracing import bind
from staged.ops.printing import Message, show
from staged.pytrees.results import Results


def print(
    fmt: str, *args: Any, ordered: bool = False, partitioned: bool = False, **kwargs: Any
) -> None:
    """Prints `fmt.format(*args, **kwargs)` at each call, with the values of traced arrays.

    In a loop it prints at each trip, and under `vmap` for each member. A compiled function's lines
    appear in order when its call returns, so `ordered` and `partitioned` are ignored. A
    `while_loop` shows its first 10,000 trips, or 16 MB of values, and then how many more there
    were.
    """
    if not isinstance(fmt, str):
        raise ArgumentError(f"print needs a format first, got {fmt!r}", 'Write print("{}", x).')
    leaves, arrays = Results.flatten((args, kwargs))
    message = Message(fmt, leaves.structure, tuple(leaves.static.items()))
    try:  # So that a wrong format is refused at its own line, and not after the call.
        with np.printoptions(threshold=0, edgeitems=1):
            message.text(
                [
                    np.broadcast_to(np.zeros((), x.dtype), tuple(map(most, x.shape)))[()]
                    for x in arrays
                ]
            )
    except (IndexError, KeyError, ValueError, TypeError, AttributeError) as error:
        raise ArgumentError(f"the format {fmt!r} does not fit its arguments: {error!r}") from None
    bind(show, *arrays, message=message, mapped=0)
