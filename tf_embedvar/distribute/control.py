"""The coordinator's control port, and its calls to a DeepRec controller."""

import hmac
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import tensorflow as tf

from tf_embedvar.distribute import network, protocol
from tf_embedvar.distribute.protocol import MESSAGES, Credentials
from tf_embedvar.distribute.supervisor import Supervisor

_logger = logging.getLogger("tf_embedvar")
_POLL_SECONDS, _BARRIER_SECONDS = 5.0, 600.0


class ControlService:
    """Serves `UpdateServerDef`. A failure travels in the response's `code`, as in DeepRec."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        network.split("Trainer", "control_address", address, least_port=0)
        if not (network.is_loopback(address) or credentials.token or credentials.tls):
            raise ValueError(
                f"Trainer: whoever reaches {address} could send the tables to any host. Set "
                "`token` or `tls`, or use a loopback `control_address`."
            )
        self._credentials = credentials
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 4 << 20)]
        self._server = grpc.server(ThreadPoolExecutor(4), options=options)
        if credentials.tls is None:
            port = self._server.add_insecure_port(address)
        else:
            certificate, key, authority = credentials.tls.read()
            secrets = grpc.ssl_server_credentials([(key, certificate)], authority, True)
            port = self._server.add_secure_port(address, secrets)
        self.address = f"{address.rpartition(':')[0]}:{port}"

    def start(self, scale: Callable[[Any, Any], None]) -> None:
        response = MESSAGES["UpdateServerDefResponse"]

        def update(request: Any, context: grpc.ServicerContext) -> Any:
            self._authenticate(context)
            try:
                scale(*protocol.from_json(request.cluster_def))
            except ValueError as error:
                return response(code=protocol.INVALID_ARGUMENT, msg=str(error))
            except tf.errors.OpError as error:
                return response(code=error.error_code or protocol.INTERNAL, msg=error.message)
            return response(code=protocol.OK)

        handler = grpc.unary_unary_rpc_method_handler(
            update, MESSAGES["UpdateServerDefRequest"].FromString, response.SerializeToString
        )
        methods = {"UpdateServerDef": handler}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(x, methods) for x in protocol.SERVICES]
        )
        self._server.start()

    def stop(self) -> None:
        self._server.stop(grace=None)

    def _authenticate(self, context: grpc.ServicerContext) -> None:
        for name, expected in self._credentials.metadata:
            given = dict(context.invocation_metadata()).get(name, "")
            if not hmac.compare_digest(given.encode(), expected.encode()):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")


class Controller:
    """Asks a controller whether to scale, as the chief among DeepRec's trainers does."""

    def __init__(self, address: str, every: int) -> None:
        network.split("Trainer", "controller", address)
        self._address, self._every, self._steps = address, every, 0

    def count_step(self) -> None:
        self._steps += 1

    def poll(self, supervisor: Supervisor) -> None:
        if self._steps < self._every:
            return
        self._steps = 0
        try:
            answer = self._call("IsReadyScaling", _POLL_SECONDS, task_index=0)
            if answer.code == protocol.OK and answer.scaling_action:
                supervisor.flight.settle()
                with supervisor.stepping_aside():  # for the `UpdateServerDef` that comes meanwhile
                    self._call("ReadyToUpdate", _BARRIER_SECONDS)
        except grpc.RpcError as error:
            _logger.warning("Training on, though %s failed: %s", self._address, error.details())

    def _call(self, method: str, seconds: float, **fields: Any) -> Any:
        return protocol.call(self._address, method, seconds, Credentials(), **fields)
