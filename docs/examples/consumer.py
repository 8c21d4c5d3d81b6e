"""A consumer that prints decisions. It needs pyzmq and msgpack: python consumer.py tcp://127.0.0.1:5556"""

import sys

import msgpack
import zmq

socket = zmq.Context().socket(zmq.SUB)
socket.connect(sys.argv[1])
socket.subscribe("decision/")
socket.subscribe("status/")
while True:
    topic, payload = socket.recv_multipart()
    message = msgpack.unpackb(payload)
    print(topic.decode(), message.get("counts") or message["label"] or message["reason"], flush=True)
