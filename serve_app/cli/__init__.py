"""The `peft-serve` command. Each subcommand imports its own work, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from serve_app import __version__
from serve_app.cli import options as o
from serve_app.cli.console import explaining_failures

app = typer.Typer(
    help="Serve whatever PEFT trained, on Ray Serve.", no_args_is_help=True, add_completion=False
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"peft-serve {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    model: o.Model,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
    address: Annotated[
        str | None, typer.Option(help="Attach to this Ray cluster: `auto` or HOST:PORT.")
    ] = None,
    name: Annotated[str, typer.Option(help="The Serve application's name.")] = "peft-serve",
    route_prefix: Annotated[str, typer.Option(help="Serve under this path.")] = "/",
) -> None:
    """Serve a model until Ctrl-C or SIGTERM, which let the requests in flight finish."""
    with explaining_failures():
        from serve_app.cli.run import serve_until_stopped

        args = o.gather(model, adapter, setting, base_model, dtype, quantization)
        serve_until_stopped(args, host, port, address, name, route_prefix)


@app.command()
def status(
    address: Annotated[str, typer.Option(help="The Ray cluster: `auto` or HOST:PORT.")] = "auto",
    name: Annotated[str | None, typer.Option(help="The application, if there are several.")] = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for Serve.")] = 900,
) -> None:
    """After `serve deploy`, wait until every replica serves the config. Exit 1 if any refuses."""
    with explaining_failures():
        from serve_app.cli.status import await_release

        await_release(address, name, timeout)


@app.command()
def check(
    model: o.Model,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    prompt: Annotated[str, typer.Option(help="What base and adapter are asked.")] = (
        "Hello, my order has not arrived. What should I do?"
    ),
    as_json: o.Json = False,
    gpu_memory: Annotated[
        float | None,
        typer.Option(min=1, help="Load nothing; say whether it fits a card of this many GB."),
    ] = None,
) -> None:
    """Say what a folder holds and how it is served, and show that its adapter acts."""
    with explaining_failures(as_json):
        from serve_app.cli.check import print_fit, print_report

        args = o.gather(model, adapter, setting, base_model, dtype, quantization)
        if gpu_memory is None:
            print_report(args, prompt, as_json)
            return
        fits = print_fit(args, gpu_memory, as_json)
    raise typer.Exit(0 if fits else 1)


@app.command()
def config(
    model: o.Model,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
) -> None:
    """Print a Serve config, for `serve run` or `serve deploy`."""
    with explaining_failures():
        from serve_app.cli.config import serve_config

        args = o.gather(model, adapter, setting, base_model, dtype, quantization)
        print(serve_config(args, host, port), end="")


@app.command("eval")
def evaluate(
    model: Annotated[str, typer.Argument(metavar="RUN", help="A Trainer's output, or an adapter.")],
    data: o.Data,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    exact_match: Annotated[bool, typer.Option(help="Also generate each answer.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the losses in this PNG or SVG.")] = None,
    as_json: o.Json = False,
) -> None:
    """Score the base and every checkpoint on held-out rows, and mark the best."""
    with explaining_failures(as_json):
        from serve_app.cli.evaluate import print_scores

        args = o.gather(model, adapter, setting, base_model, dtype, quantization)
        print_scores(args, data, exact_match, plot, as_json)


@app.command()
def batch(
    model: o.Model,
    data: o.Data,
    output: Annotated[Path, typer.Option(help="JSON Lines, one row for each row of the data.")],
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
) -> None:
    """Answer a file of `POST /` payloads in order. Run it again to resume."""
    with explaining_failures():
        from serve_app.cli.batch import answer_file

        args = o.gather(model, adapter, setting, base_model, dtype, quantization)
        failed = answer_file(args, data, output)
    raise typer.Exit(1 if failed else 0)
