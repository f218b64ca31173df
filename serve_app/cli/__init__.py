"""The `peft-serve` command. Each subcommand imports its own work, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from serve_app import __version__
from serve_app.cli import options as o
from serve_app.cli.config_file import read_config
from serve_app.cli.console import explaining_failures

_HOST = "127.0.0.1"
_PORT = 8000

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
    model: o.Model = None,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    config: o.Config = None,
    name: o.Name = None,
    host: o.Host = None,
    port: o.Port = None,
    address: Annotated[
        str | None, typer.Option(help="Attach to this Ray cluster: `auto` or HOST:PORT.")
    ] = None,
    route_prefix: Annotated[str | None, typer.Option(help="Serve under this path.")] = None,
) -> None:
    """Serve a model until Ctrl-C or SIGTERM, which let the requests in flight finish."""
    with explaining_failures():
        from serve_app.cli.run import serve_until_stopped

        deployed = read_config(config, name)
        args = o.gather(model, adapter, setting, base_model, dtype, quantization, deployed.args)
        serve_until_stopped(
            args,
            host or deployed.host or _HOST,
            port or deployed.port or _PORT,
            address,
            name or deployed.name or "peft-serve",
            route_prefix or deployed.route_prefix or "/",
        )


@app.command()
def status(
    address: Annotated[str, typer.Option(help="The Ray cluster: `auto` or HOST:PORT.")] = "auto",
    config: o.Config = None,
    name: o.Name = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for Serve.")] = 900,
) -> None:
    """After `serve deploy`, wait until every replica serves the config. Exit 1 if any refuses."""
    with explaining_failures():
        from serve_app.cli.status import await_release

        await_release(address, name or read_config(config, name).name, timeout)


@app.command()
def alias(
    name: Annotated[str, typer.Argument(help="The alias, such as `prod`.")],
    adapters: Annotated[
        list[str] | None, typer.Argument(metavar="ADAPTER[=WEIGHT]...", help="As in v2=9 v3=1.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the alias.")] = False,
    url: Annotated[str, typer.Option(help="The server.")] = f"http://{_HOST}:{_PORT}",
) -> None:
    """Move an alias on a running server that takes changes. The key is $PEFT_SERVE_API_KEY."""
    with explaining_failures():
        from serve_app.cli.alias import move_alias

        move_alias(url, name, adapters or [], delete)


@app.command()
def key(name: Annotated[str, typer.Argument(help="Whose it is, such as `team-a`.")]) -> None:
    """Make an API key, and print it with its entry for the config. It is stored nowhere."""
    with explaining_failures():
        from serve_app.cli.key import print_new_key

        print_new_key(name)


@app.command()
def check(
    model: o.Model = None,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    config: o.Config = None,
    name: o.Name = None,
    prompt: Annotated[str, typer.Option(help="What base and adapter are asked.")] = (
        "Hello, my order has not arrived. What should I do?"
    ),
    audio: Annotated[Path | None, typer.Option(help="What a model of speech hears.")] = None,
    as_json: o.Json = False,
    gpu_memory: Annotated[
        float | None,
        typer.Option(min=1, help="Load nothing; say whether it fits a card of this many GB."),
    ] = None,
) -> None:
    """Say what a folder holds and how it is served, and show that its adapter acts."""
    with explaining_failures(as_json):
        from serve_app.cli.check import print_fit, print_report

        deployed = read_config(config, name)
        args = o.gather(model, adapter, setting, base_model, dtype, quantization, deployed.args)
        if gpu_memory is None:
            print_report(args, prompt, audio, as_json)
            return
        fits = print_fit(args, gpu_memory, as_json)
    raise typer.Exit(0 if fits else 1)


@app.command("config")
def print_config(
    model: o.Model = None,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    config: o.Config = None,
    name: o.Name = None,
    host: o.Host = None,
    port: o.Port = None,
) -> None:
    """Print a Serve config, for `serve run` or `serve deploy`."""
    with explaining_failures():
        from serve_app.cli.config import serve_config

        deployed = read_config(config, name)
        args = o.gather(model, adapter, setting, base_model, dtype, quantization, deployed.args)
        print(
            serve_config(args, host or deployed.host or _HOST, port or deployed.port or _PORT),
            end="",
        )


@app.command("eval")
def evaluate(
    data: o.Data,
    model: Annotated[
        str | None, typer.Argument(metavar="RUN", help="A Trainer's output, or an adapter.")
    ] = None,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    config: o.Config = None,
    name: o.Name = None,
    exact_match: Annotated[bool, typer.Option(help="Also generate each answer.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the losses in this PNG or SVG.")] = None,
    as_json: o.Json = False,
) -> None:
    """Score the base and every checkpoint on held-out rows, and mark the best."""
    with explaining_failures(as_json):
        from serve_app.cli.evaluate import print_scores

        deployed = read_config(config, name)
        args = o.gather(model, adapter, setting, base_model, dtype, quantization, deployed.args)
        print_scores(args, data, exact_match, plot, as_json)


@app.command()
def batch(
    data: o.Data,
    output: Annotated[Path, typer.Option(help="JSON Lines, one row for each row of the data.")],
    model: o.Model = None,
    adapter: o.Adapters = None,
    base_model: o.BaseModel = None,
    dtype: o.Dtype = None,
    quantization: o.Quantization = None,
    setting: o.Settings = None,
    config: o.Config = None,
    name: o.Name = None,
) -> None:
    """Answer a file of `POST /` payloads in order. Run it again to resume."""
    with explaining_failures():
        from serve_app.cli.batch import answer_file

        deployed = read_config(config, name)
        args = o.gather(model, adapter, setting, base_model, dtype, quantization, deployed.args)
        failed = answer_file(args, data, output)
    raise typer.Exit(1 if failed else 0)
