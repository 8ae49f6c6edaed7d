"""The `tf-embedvar` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import grpc
import tensorflow as tf

from tf_embedvar.distribute import protocol, server


def _server(args: argparse.Namespace) -> None:
    address, job, task = (args.address, args.job, 0) if args.address else server.from_environment()
    server.serve(address, job, task, args.until_stdin_ends)


def _scale(args: argparse.Namespace) -> None:
    token = args.token_file.read_text().strip() if args.token_file else None
    credentials = protocol.Credentials(token, protocol.Tls(*args.tls) if args.tls else None)
    ps, workers = (
        x and [one for listed in x for one in listed.split(",")] for x in (args.ps, args.workers)
    )
    cluster = protocol.to_json(ps, workers)
    try:
        answer = protocol.call(
            args.address, "UpdateServerDef", None, credentials, cluster_def=cluster
        )
    except grpc.RpcError as error:
        raise OSError(f"The call to {args.address} failed: {error.details()}") from None
    if answer.code != protocol.OK:
        raise ValueError(answer.msg)
    print("Scaled.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tf-embedvar")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("server", help="run a parameter server or a worker")
    command.add_argument("--address", metavar="HOST:PORT", help="by default, from TF_CONFIG")
    command.add_argument("--job", choices=["ps", "worker"], default="ps", help="for its logs")
    command.add_argument("--until-stdin-ends", action="store_true", help="and so with its parent")
    command.set_defaults(run=_server)

    command = commands.add_parser("scale", help="change the servers or workers of a Trainer")
    command.add_argument("address", metavar="HOST:PORT", help="the Trainer's control address")
    command.add_argument("--ps", nargs="+", metavar="HOST:PORT", help="the whole new list")
    command.add_argument("--workers", nargs="+", metavar="HOST:PORT", help="the whole new list")
    command.add_argument("--token-file", type=Path, metavar="FILE", help="has the Trainer's token")
    command.add_argument("--tls", nargs=3, metavar=("CERT", "KEY", "CA"), help="PEM files")
    command.set_defaults(run=_scale)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except (OSError, ValueError, tf.errors.OpError) as error:
        sys.exit(f"tf-embedvar: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main()
