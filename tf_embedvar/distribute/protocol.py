"""DeepRec's ElasticTrainingService: its messages, and who may call it."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory

from tf_embedvar.distribute import network

# DeepRec's copies of the service differ only in their package.
SERVICES = [f"{package}.ElasticTrainingService" for package in ("deeprec", "deeprecmaster", "des")]
OK, INVALID_ARGUMENT, INTERNAL = 0, 3, 13

# Fields are numbered from 1 in this order. An enum travels as an int32 does.
_STATUS = {"code": int, "msg": str}
_FIELDS: dict[str, dict[str, type]] = {
    "IsReadyScalingRequest": {"task_index": int},
    "IsReadyScalingResponse": {**_STATUS, "scaling_action": int, "ps_num": int},
    "ReadyToUpdateRequest": {},
    "ReadyToUpdateResponse": {},
    "UpdateServerDefRequest": {"cluster_def": str},
    "UpdateServerDefResponse": _STATUS,
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="elastic.proto", syntax="proto3")
    field = descriptor_pb2.FieldDescriptorProto
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            wire = field.TYPE_INT32 if kind is int else field.TYPE_STRING
            message.field.add(name=field_name, number=number, type=wire, label=field.LABEL_OPTIONAL)
    return message_factory.GetMessages([file])


MESSAGES = _message_classes()


@dataclasses.dataclass(frozen=True)
class Tls:
    """Paths of PEM files: one's own certificate and key, and who has signed the other side's."""

    certificate: str | os.PathLike[str]
    key: str | os.PathLike[str]
    authority: str | os.PathLike[str]

    def read(self) -> list[bytes]:
        return [Path(path).read_bytes() for path in (self.certificate, self.key, self.authority)]


@dataclasses.dataclass(frozen=True)
class Credentials:
    token: str | None = dataclasses.field(default=None, repr=False)
    tls: Tls | None = None

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (
            isinstance(token, str)
            and token.isascii()
            and token.isprintable()
            and token.strip() == token != ""
        ):
            raise ValueError("`token` must be printable ASCII, not empty, with no space at an end.")
        if not isinstance(self.tls, Tls | None):
            raise TypeError(f"`tls` must be an `ev.distribute.Tls`. Received: {type(self.tls)}")

    @property
    def metadata(self) -> list[tuple[str, str]]:
        return [("authorization", f"Bearer {self.token}")] if self.token else []

    def channel(self, address: str) -> grpc.Channel:
        network.split("scale", "address", address)
        if self.tls is None:
            return grpc.insecure_channel(f"dns:///{address}", network.CHANNEL_OPTIONS)
        certificate, key, authority = self.tls.read()
        secrets = grpc.ssl_channel_credentials(authority, key, certificate)
        return grpc.secure_channel(f"dns:///{address}", secrets, network.CHANNEL_OPTIONS)


def call(
    address: str, method: str, seconds: float | None, credentials: Credentials, **fields: Any
) -> Any:
    """Calls a method under whichever package has it."""
    request, response = MESSAGES[f"{method}Request"], MESSAGES[f"{method}Response"]
    with credentials.channel(address) as channel:
        for service in SERVICES:
            stub = channel.unary_unary(
                f"/{service}/{method}", request.SerializeToString, response.FromString
            )
            try:
                return stub(request(**fields), seconds, credentials.metadata)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNIMPLEMENTED or service == SERVICES[-1]:
                    raise


def to_json(servers: list[str] | None, workers: list[str] | None) -> str:
    jobs = {"ps": servers, "worker": workers}
    return json.dumps({"cluster": {job: x for job, x in jobs.items() if x is not None}})


def from_json(text: str) -> tuple[Any, Any]:
    """Returns the servers and the workers, or None for a list that is left out."""
    try:
        cluster = json.loads(text)["cluster"]
        return cluster.get("ps"), cluster.get("worker")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(
            '`cluster_def` must be JSON like {"cluster": {"ps": ["host:2222"]}}. '
            f"Received: {text!r:.200}"
        ) from None
