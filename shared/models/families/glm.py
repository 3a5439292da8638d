"""GLM has DeepSeek-V3's experts and MTP layer.

GLM-4.5 to 4.7 have grouped-query attention with RoPE on a part of each head, and GLM-4.7-Flash has
V3's latent attention. GLM-5 has V3.2's sparse attention, but its indexer's RoPE is interleaved, and
some layers have no indexer and attend to the positions that the last one picked.
"""

from dataclasses import replace

from baton.shared.errors import SetupError
from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.layers.latent import last_selection
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.families import deepseek
from baton.shared.models.latent_builder import key_selector, latent_attention, latent_decoder
from baton.shared.models.rope import read_partial_rope


def glm4_moe(builder: LayerBuilder) -> Decoder:
    return builder.decoder(glm4_moe_layer, read_partial_rope(builder.config, builder.head_dim))


def glm4_moe_lite(builder: LayerBuilder) -> Decoder:
    return latent_decoder(builder, glm4_moe_lite_layer)


def glm5(builder: LayerBuilder) -> Decoder:
    if builder.config.texts("indexer_types")[:1] == ["shared"]:
        raise SetupError("config.json: the first of indexer_types has no earlier layer to share.")
    return replace(latent_decoder(builder, glm5_layer), block_size=deepseek.SPARSE_BLOCK_SIZE)


def glm4_moe_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config = builder.config
    attention = builder.attention(
        f"{prefix}.self_attn",
        biases="qkv" if config.flag("attention_bias") else "",
        norms="each head" if config.flag("use_qk_norm") else None,
    )
    block = deepseek.feed_forward(builder, f"{prefix}.mlp", deepseek.is_leading(config, number))
    return builder.layer(prefix, attention, block)


def glm4_moe_lite_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config = builder.config
    attention = latent_attention(builder, f"{prefix}.self_attn", config.flag("rope_interleave"))
    block = deepseek.feed_forward(
        builder, f"{prefix}.mlp", deepseek.is_listed_dense(config, number)
    )
    return builder.layer(prefix, attention, block)


def glm5_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config = builder.config
    config.pass_over("rope_interleave", True)
    config.pass_over("indexer_rope_interleave", True)
    shares = config.texts("indexer_types")[number : number + 1] == ["shared"]
    indexer = f"{prefix}.self_attn.indexer"
    selector = last_selection if shares else key_selector(builder, indexer, interleaved=True)
    attention = replace(latent_attention(builder, f"{prefix}.self_attn"), selector=selector)
    block = deepseek.feed_forward(
        builder, f"{prefix}.mlp", deepseek.is_listed_dense(config, number)
    )
    return builder.layer(prefix, attention, block)
