"""The contract between an agent and its workers: `worker.proto` and the types generated from it."""

from importlib.metadata import version

RELEASE = version("baton")
SOCKET_NAME = "worker.sock"

# A step's hidden states, or a long prompt, outgrow gRPC's default of 4 MiB.
CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))
# Lists what a partial copy of a model lacks: see LoadRequest.path.
HOLES_FILE = ".holes"
