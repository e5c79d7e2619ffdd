"""Serves two models with the umbridge package, on the listening socket whose number is given."""

import math
import socket
import sys

import umbridge
from aiohttp import web


class Model(umbridge.Model):
    def __init__(self, name, inputs, outputs, fn):
        super().__init__(name)
        self.inputs, self.outputs, self.fn = inputs, outputs, fn

    def get_input_sizes(self, config):
        return self.inputs

    def get_output_sizes(self, config):
        return self.outputs

    def supports_evaluate(self):
        return True

    def __call__(self, parameters, config):
        return self.fn(parameters, config)


def decay(parameters, config):
    return [[parameters[0][0] * math.exp(-float(config["rate"]) * t) for t in range(4)]]


if __name__ == "__main__":
    # serve_models would listen on every interface.
    run_app, listener = web.run_app, socket.socket(fileno=int(sys.argv[1]))
    web.run_app = lambda app, port: run_app(app, sock=listener, print=None)
    echo = Model("echo", [2, 1], [2, 1], lambda parameters, config: parameters)
    umbridge.serve_models([Model("forward", [1], [4], decay), echo])
