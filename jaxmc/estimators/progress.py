"""The progress bar, and Ctrl-C for a run that shows one."""

import contextlib
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.printing import rounded

_SECONDS_BETWEEN_UPDATES = 0.1


class _Display:
    """The host's side. Compiled code is reused between runs, so it talks to one shared display."""

    bar: Any = None
    signals: socket.socket | None = None
    last = (0, 0.0)

    def interrupted(self) -> bool:
        if self.signals is None or not select.select([self.signals], [], [], 0)[0]:
            return False
        return signal.SIGINT in self.signals.recv(4096, socket.MSG_PEEK)

    def update(
        self, counts: tuple[int, int], spent: Array, finished: Array, value: Array, error: Array
    ) -> np.int32:
        from tqdm.auto import tqdm

        draws, batches, done, now = counts[0], counts[1], int(spent), time.monotonic()
        if done == 1 or self.bar is None:
            self.bar, self.last = tqdm(total=draws, unit="draw", unit_scale=True), (0, now - 1)
        self.bar.set_postfix_str(" ± ".join(rounded(float(value), float(error))), refresh=False)
        self.bar.update(draws * done // batches - self.bar.n)
        pace = (done - self.last[0]) / max(now - self.last[1], 1e-6)
        self.last = (done, now)
        if finished or self.interrupted():
            self.bar.close()
            return np.int32(0)
        return np.int32(min(done + max(1, pace * _SECONDS_BETWEEN_UPDATES), batches))


_display = _Display()


def show(
    draws: int, batches: int, done: Array, finished: Array, value: Array, error: Array
) -> Array:
    """Update the bar. Returns the batch at which to update it next, or 0 after Ctrl-C."""

    def update(*args: Array) -> np.int32:
        return _display.update((draws, batches), *args)

    result = jax.ShapeDtypeStruct((), jnp.int32)
    return jax.pure_callback(update, result, done, finished, value, error, vmap_method="sequential")


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Turn Ctrl-C into a request that the compiled loop stop, then raise it as usual."""
    try:
        import tqdm  # noqa: F401
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: install jaxmc's progress extra.") from error
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # The main thread is blocked in compiled code, where no Python handler runs, but the signal
    # still writes to the wakeup socket. The handler only keeps an exception out of the callback.
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        handler = signal.signal(signal.SIGINT, lambda *_: None)
        wakeup, _display.signals = signal.set_wakeup_fd(writer.fileno()), reader
        try:
            yield
        finally:
            interrupted, _display.signals = _display.interrupted(), None
            signal.set_wakeup_fd(wakeup)
            signal.signal(signal.SIGINT, handler)
    if interrupted:
        raise KeyboardInterrupt
