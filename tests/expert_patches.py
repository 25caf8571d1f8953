"""Changes to a mixture of experts: some right, some not."""

import torch


def _blocks(model):
    return [layer.mlp for layer in model.model.layers]


def _fuse(block):
    """One kernel for the whole block, which calls none of its modules."""

    def forward(hidden):
        flat = hidden.flatten(0, 1)
        shares, chosen = (flat.float() @ block.gate.weight.float().T).softmax(-1).topk(block.top_k)
        return block.experts.forward(flat, chosen, shares / shares.sum(-1, keepdim=True)).view_as(hidden)

    block.forward = forward


def fused_blocks(model):
    for block in _blocks(model):
        _fuse(block)


def experts_renumbered(model):
    """Right: the router's rows move with the experts, as when a server balances their load."""
    for block in _blocks(model):
        for weight in (block.gate.weight, *block.experts.parameters()):
            weight.copy_(weight.roll(1, 0))


def _reroute(model, change):
    for block in _blocks(model):

        def reroute(router, inputs, output):
            chosen = change(output[0].float()).topk(router.top_k).indices
            return output[0], output[0].float().gather(1, chosen).softmax(-1), chosen

        block.gate.register_forward_hook(reroute)


def one_expert_favoured(model):
    """Every number is right for the experts that were chosen."""
    _reroute(model, lambda scores: scores + 0.5 * (torch.arange(scores.shape[1]) == 0))


def worst_experts_chosen(model):
    _reroute(model, torch.neg)


def _in_pieces(model, pieces, scale=1.0):
    for block in _blocks(model):

        def forward(hidden, block=block):
            flat = hidden.flatten(0, 1)
            _, shares, chosen = block.gate(flat)
            output = torch.empty_like(flat)
            for rows in pieces(torch.arange(len(flat))):
                output[rows] = block.experts(flat[rows], chosen[rows], shares[rows] * scale)
            return output.view_as(hidden)

        block.forward = forward


def experts_called_on_halves(model):
    _in_pieces(model, lambda rows: rows.chunk(2))


def experts_called_on_reversed_tokens(model):
    _in_pieces(model, lambda rows: [rows.flip(0)])


def halves_scaled_twice(model):
    _in_pieces(model, lambda rows: rows.chunk(2), scale=1.5)
