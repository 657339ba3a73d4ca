import asyncio
import signal
import sys
import threading

import pytest

from tracegym.core.system import threads


async def exit_later():
    sys.exit(2)


@pytest.mark.parametrize("function", [sys.exit, exit_later, iter([]).__next__])
def test_a_function_that_exits_or_stops_is_an_ordinary_error(function):
    with pytest.raises(RuntimeError, match=r"SystemExit|StopIteration"):
        asyncio.run(threads.Worker().call(function))


def test_ctrl_c_inside_a_running_loop_cancels_the_work():
    ended = []

    async def work():
        try:
            await asyncio.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async def cell():
        with pytest.raises(KeyboardInterrupt):
            threads.wait(work())

    previous, loop = signal.signal(signal.SIGINT, signal.default_int_handler), asyncio.new_event_loop()
    try:
        loop.run_until_complete(cell())
    finally:
        loop.close()
        signal.signal(signal.SIGINT, previous)
    assert ended
