from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


def register(model):
    def too_sharp(*arguments, scaling, **options):
        return sdpa_attention_forward(*arguments, scaling=1.02 * scaling, **options)

    AttentionInterface.register("too_sharp", too_sharp)
    AttentionMaskInterface.register("too_sharp", sdpa_mask)
