"""`agents-tk serve`."""

import logging
from pathlib import Path
from typing import Any

import click

from agents_tk.cli.device import device_option, use_device
from agents_tk.cli.reporting import debug_option, import_quietly
from agents_tk.runs.folder import policy_folder

_PORT = click.IntRange(0, 65535)


def _read_labels(context: Any, parameter: Any, texts: tuple[str, ...]) -> dict[str, int]:
    labels = {}
    for text in texts:
        label, _, number = text.partition("=")
        if not number.isdecimal() or label in labels:
            raise click.BadParameter(f"give each label once, as in stable=3, not {text!r}.")
        labels[label] = int(number)
    return labels


@click.command()
@click.argument("base", type=click.Path(exists=True, path_type=Path))
@click.option("--name", help="The model's name in URLs.  [default: the base folder's]")
@click.option("--rest-port", type=_PORT, default=8501, show_default=True, help="0 picks one.")
@click.option("--grpc-port", type=_PORT, default=8500, show_default=True, help="0 picks one.")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. 0.0.0.0 is every interface.",
)
@click.option(
    "--label",
    "labels",
    metavar="LABEL=VERSION",
    multiple=True,
    callback=_read_labels,
    help="Give a version one of TF Serving's own labels, until this server stops. It may be "
    "repeated, and implies --all-versions. `agents-tk label` sets labels that can change.",
)
@click.option(
    "--all-versions", is_flag=True, help="Serve all older versions too, and not just one."
)
@click.option("--embedded", is_flag=True, help="Use the embedded server even for --host 0.0.0.0.")
@device_option
@debug_option
def serve(base: Path, **options: Any) -> None:
    """Serve a policy over REST and gRPC, and follow its versions and labels.

    BASE is a base folder of versions, its models.config, one version, or a run folder. This starts
    an embedded server with TF Serving's protocols. TF Serving itself cannot listen on one address
    alone, so it starts only for --host 0.0.0.0, if tensorflow_model_server is on PATH.
    """
    use_device(options["device"])
    launch = import_quietly("exporters.serving.launch")
    logger = logging.getLogger("exporters")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    launch.serve(launch.Plan(policy_folder(base), **options))
