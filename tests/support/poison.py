"""A transport that makes a missing wait, or a buffer reused too early, as loud as it can be."""

import torch

from lightning_dp.comm.transport import NativeTransport, Pending


class PoisonTransport(NativeTransport):
    """Outputs hold NaN from launch until `wait`, which also checks that nobody has written to a buffer."""

    def all_reduce(self, buffer):
        copy = buffer.clone()
        return self._defer(super().all_reduce(copy), [(buffer, copy)], [buffer])

    def reduce_scatter(self, buffer, bounds, out, add=False):
        result = out.clone()
        return self._defer(
            super().reduce_scatter(buffer.clone(), bounds, result, add), [(out, result)], [buffer]
        )

    def all_gather(self, buffer, bounds, first=None):
        if first:
            first()
        copy = buffer.clone()
        return self._defer(super().all_gather(copy, bounds), [(buffer, copy)], [])

    def run(self, job, sent, *buffers):
        copies = [buffer.clone() for buffer in buffers]
        return self._defer(super().run(job, sent, *copies), [(buffers[-1], copies[-1])], buffers[:-1])

    def _defer(self, pending, outputs, clobbered):
        poisoned = [tensor.data.view(torch.uint8) for tensor in (*clobbered, *(out for out, _ in outputs))]
        for raw in poisoned:
            raw.fill_(255)  # NaN in every floating-point format

        def wait():
            pending.wait()
            assert all((raw == 255).all() for raw in poisoned), "a buffer was written to while in flight"
            for out, result in outputs:
                out.data.copy_(result)

        return Pending(wait, self.traffic)
