"""Ctrl-C stops `train`, `sweep` and the CLI."""

import gc
import pathlib
import signal
import sys
import time

import pytest
from helpers import run_python, start_python, wait_until

from jaxchaos.core.interrupts import ensure_interruptible


def test_interrupt_in_a_gc_callback_is_raised_again():
    def raise_interrupt(*_):
        gc.callbacks.remove(raise_interrupt)
        raise KeyboardInterrupt

    @ensure_interruptible()
    def collect_and_wait():
        gc.callbacks.append(raise_interrupt)
        gc.collect(0)
        wait_until(lambda: False, timeout=4)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            collect_and_wait()
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.slow
def test_interrupt_stops_train_and_sweep_in_a_gc_callback_and_while_running():
    output = run_python(
        """
        import gc, signal, threading, jax, jaxchaos as jc
        signal.signal(signal.SIGINT, signal.default_int_handler)
        main_thread, pending_triggers = threading.get_ident(), []

        def raise_interrupt(*_):
            gc.callbacks.remove(raise_interrupt)
            raise KeyboardInterrupt

        def interrupt_in_gc_callback():
            gc.callbacks.append(raise_interrupt)
            gc.collect()

        def interrupt_after_delay():
            threading.Timer(3, signal.pthread_kill, [main_thread, signal.SIGINT]).start()

        @jc.component
        class InterruptingTask(jc.MackeyGlass):
            def step(self, state, action, draws):
                if pending_triggers:
                    pending_triggers.pop()()
                return super().step(state, action, draws)

        agent, env = jc.NetworkQ(4, 0), InterruptingTask()
        for function, args in (jc.train, [jax.random.key(0)]), (jc.sweep, []):
            for trigger in interrupt_in_gc_callback, interrupt_after_delay:
                pending_triggers.append(trigger)
                try:
                    function(agent, env, *args, steps=10**9)
                except KeyboardInterrupt:
                    print("stopped")
        """
    )
    assert output == "stopped\n" * 4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("library", ["_multiarray_umath", "libjax_common"])
def test_cli_interrupted_during_import_prints_one_line(tmp_path, library):
    config_path = tmp_path / "long.toml"
    config_path.write_text(
        'steps = 1_000_000_000\ntask.type = "GridWorld"\nagents.one.type = "ChaoticQ"'
    )
    process = start_python(
        """
        import runpy, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        runpy.run_module("jaxchaos", run_name="__main__")
        """,
        "run",
        config_path,
    )
    while library not in pathlib.Path(f"/proc/{process.pid}/maps").read_text():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130
    assert stderr == "jaxchaos: interrupted; run the same command to resume\n"
