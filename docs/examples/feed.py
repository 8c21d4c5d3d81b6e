"""A feed of ten synthetic chips. It needs pyzmq and msgpack: python feed.py tcp://127.0.0.1:5555"""

import sys

import msgpack
import zmq

socket = zmq.Context().socket(zmq.XPUB)
socket.connect(sys.argv[1])
socket.recv()  # Wait for the node's subscription. Messages sent before it are dropped.
for seq in range(10):
    pixels = bytes((seq + index) % 256 for index in range(64 * 64))
    chip = {"v": 1, "sensor": "mast", "seq": seq, "shape": [64, 64], "dtype": "uint8", "data": pixels}
    socket.send_multipart([b"chip/mast/", msgpack.packb(chip)])
socket.context.destroy(linger=5000)  # Block up to 5 s until the queued messages are sent.
