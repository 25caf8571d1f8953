"""Speculative decoding: set up the draft model's next step from what the target just accepted.

A row is in one of four states:

    stopped     it has finished; its draft state is cleared
    blocked     it waits for cache blocks; the draft skips it and keeps its lengths
    prefilling  the target has read the prompt and chosen one token, which joins the draft's input
    decoding    the draft is fed the tokens that the target accepted, from where they began

`drop_first_token` is for drafts whose input is shifted left by one. With `prefill_elsewhere`, the draft's
cache already holds the prompt, so it is fed the new token alone.
"""

import torch
import triton
import triton.language as tl

NO_TOKEN = -1


def preprocess(
    # What the target did. Only read.
    accepted_tokens,  # int64 [B, max_draft_tokens + 1]
    accepted_counts,  # int32 [B]
    target_stopped,  # bool [B]
    blocked,  # bool [B]
    prefill_lengths,  # int32 [B]; 0 unless the row is prefilling
    decode_lengths,  # int32 [B]
    target_steps,  # int64 [B]
    # The draft's state. Updated in place.
    draft_tokens,  # int64 [B, max_draft_tokens + 1]
    input_ids,  # int64 [B, longest prompt + 1]
    fed_lengths,  # int32 [B]: how many tokens the draft reads in this step
    cached_lengths,  # int32 [B]: how many its cache already holds
    draft_steps,  # int64 [B]
    draft_stopped,  # bool [B]
    anyone_running,  # bool [1], on the host
    *,
    max_draft_tokens,
    drop_first_token,
    prefill_elsewhere,
):
    shift = int(drop_first_token)
    for row in range(len(accepted_tokens)):
        draft_tokens[row] = NO_TOKEN
        draft_stopped[row] = target_stopped[row] | blocked[row]
        if target_stopped[row]:
            fed_lengths[row] = cached_lengths[row] = 0
        elif blocked[row]:
            fed_lengths[row] = 0
        elif prefill_lengths[row] > 0:
            position = int(prefill_lengths[row]) - shift
            input_ids[row, position] = draft_tokens[row, 0] = accepted_tokens[row, 0]
            fed_lengths[row], cached_lengths[row] = (1, position) if prefill_elsewhere else (position + 1, 0)
            draft_steps[row] = 0
        else:
            count = min(int(accepted_counts[row]), max_draft_tokens + 1)
            draft_tokens[row, :count] = accepted_tokens[row, :count]
            fed_lengths[row] = count
            cached_lengths[row] = decode_lengths[row] - count - shift
            draft_steps[row] = target_steps[row] - count
    anyone_running[0] = not draft_stopped.all()


@triton.jit
def preprocess_kernel(
    accepted_tokens,
    accepted_counts,
    target_stopped,
    blocked,
    prefill_lengths,
    decode_lengths,
    target_steps,
    draft_tokens,
    input_ids,
    fed_lengths,
    cached_lengths,
    draft_steps,
    draft_stopped,
    anyone_running,
    batch,
    input_stride,
    WIDTH: tl.constexpr,
    SHIFT: tl.constexpr,
    PREFILL_ELSEWHERE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # One program holds the whole batch, so the flag needs no atomics and no reset.
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    real = rows < batch
    stopped = tl.load(target_stopped + rows, mask=real, other=True)
    running = ~stopped & ~tl.load(blocked + rows, mask=real, other=True)
    prompt = tl.load(prefill_lengths + rows, mask=real, other=0)
    prefilling, decoding = running & (prompt > 0), running & (prompt <= 0)
    accepted = tl.minimum(tl.load(accepted_counts + rows, mask=decoding, other=0), WIDTH)
    count = tl.where(prefilling, 1, accepted)

    cells = rows[:, None] * WIDTH + columns
    tokens = tl.load(accepted_tokens + cells, mask=columns < count[:, None], other=-1)
    tl.store(draft_tokens + cells, tokens, mask=real[:, None] & (columns < WIDTH))
    position = prompt - SHIFT
    first = tl.load(accepted_tokens + rows * WIDTH, mask=prefilling, other=0)
    tl.store(input_ids + rows * input_stride + position, first, mask=prefilling)

    fed = count
    cached = tl.where(decoding, tl.load(decode_lengths + rows, mask=decoding, other=0) - count - SHIFT, 0)
    if PREFILL_ELSEWHERE:
        cached = tl.where(prefilling, position, cached)
    else:
        fed = tl.where(prefilling, position + 1, fed)
    tl.store(fed_lengths + rows, fed, mask=real)
    tl.store(cached_lengths + rows, cached, mask=real & (running | stopped))
    steps = tl.load(target_steps + rows, mask=decoding, other=0) - accepted
    tl.store(draft_steps + rows, steps, mask=running)
    tl.store(draft_stopped + rows, ~running, mask=real)
    tl.store(anyone_running, tl.max(running.to(tl.int32)) > 0)


def fused_preprocess(*tensors, max_draft_tokens, drop_first_token, prefill_elsewhere):
    """The tensors are those of `preprocess`, contiguous. Beside a GPU, the flag is in pinned memory."""
    batch, input_ids, width = len(tensors[0]), tensors[8], max_draft_tokens + 1
    preprocess_kernel[(1,)](
        *tensors,
        batch,
        input_ids.stride(0),
        WIDTH=width,
        SHIFT=int(drop_first_token),
        PREFILL_ELSEWHERE=prefill_elsewhere,
        ROWS=triton.next_power_of_2(batch),
        COLUMNS=triton.next_power_of_2(width),
    )


def make_inputs(batch=10, max_draft_tokens=3, seed=0):
    """Every state occurs in any four rows, and the draft's state is dirty."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, (batch, *shape), generator=generator, dtype=dtype)

    state, width = (torch.arange(batch) + seed) % 4, max_draft_tokens + 1
    return (
        integers(0, 50_000, width),
        integers(1, width + 2, dtype=torch.int32),
        state == 0,
        (state == 1) | ((state == 0) & integers(0, 2).bool()),
        integers(1, 12, dtype=torch.int32) * ((state == 2) | ((state < 2) & integers(0, 2).bool())),
        integers(20, 99, dtype=torch.int32),
        integers(10, 99),
        integers(0, 50_000, width),
        integers(0, 50_000, 12),
        integers(1, 9, dtype=torch.int32),
        integers(1, 99, dtype=torch.int32),
        integers(1, 99),
        integers(0, 2).bool(),
        torch.tensor([False]),
    )
