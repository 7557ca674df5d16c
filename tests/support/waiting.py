"""Runs in a real installation. Sends signals in quick turns, and then leaves one out."""

import json
from unittest import mock

import zmq
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

context, address = zmq.Context(), "ipc://signals"
writer, reader = (SpinCondition(is_reader, context, address) for is_reader in (False, True))
signals = reader.local_notify_socket
while not signals.poll(100):  # until the writer knows of the reader
    writer.notify()
lost = 0
for _ in range(2000):
    signals.recv()
    writer.notify()
    if lost := int(not signals.poll(5000)):
        break
with (
    mock.patch("time.monotonic", lambda: reader.last_read + 0.5),
    mock.patch.object(zmq.Poller, "poll", return_value=[]) as poll,
):
    reader.wait(5000)
longest = max(call.kwargs.get("timeout") or call.args[0] for call in poll.call_args_list)
print(json.dumps({"lost": lost, "longest_sleep_ms": longest}))
