"""The entry point of `python -m jaxchaos`."""

from jaxchaos.cli.command import run_console_script

if __name__ == "__main__":
    raise SystemExit(run_console_script())
