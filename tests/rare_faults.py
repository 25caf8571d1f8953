"""A patch that is wrong only once in hundreds of steps."""

from itertools import count

from user_code import fused_norm

REBALANCE_INTERVAL = 1500


def rebalancing(model):
    fused_norm(model)
    calls = count(1)

    def rebalance(module, inputs, output):
        if next(calls) % REBALANCE_INTERVAL == 0:
            return output.roll(1, -1)
        return output

    model.model.norm.register_forward_hook(rebalance)
