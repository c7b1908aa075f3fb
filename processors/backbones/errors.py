"""The error for a backbone that cannot be used as it was asked to be."""


class UnsupportedBackbone(ValueError):
    """The backbone cannot give each question the answer that it would get if asked alone.

    >>> try:
    ...     processors.check_backbone(backbone, attn_implementation="flash_attention_2")
    ... except processors.UnsupportedBackbone as error:
    ...     print(error)
    flash attention cannot take the mask that isolates questions; use sdpa
    """
